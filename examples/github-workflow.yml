# For a trainer that builds on TRL. Copy it to .github/workflows/seqcheck.yml, and change
# my_trainer/data.py:Collator and train.py to your own. Write the snapshot once, with the command
# below and --update-snapshot, and commit it.
#
# It expects requirements-dev.txt to pin the releases that you use, with pytest and with seqcheck
# by its git URL, and tests/ to hold a test such as:
#
#     @seqcheck.parametrize(Collator)
#     def test_collator(rule):
#         rule()
name: seqcheck

on:
  pull_request:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  pull-request:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 20
    permissions:
      contents: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: requirements-dev.txt
      - run: pip install -r requirements-dev.txt -e .
      - run: pytest tests

      - name: Does the command train what it did?
        id: command
        if: ${{ !cancelled() }}
        run: >-
          seqcheck run --snapshot tests/train.toml --json report.json
          -- python train.py {model} {data}

      - name: Write what changed
        if: ${{ !cancelled() && steps.command.outcome == 'failure' }}
        continue-on-error: true
        run: seqcheck report report.json --markdown comment.md

      # A fork's pull request may not be commented on, so the job's summary gets the same text.
      - name: Post it
        if: ${{ !cancelled() && hashFiles('comment.md') != '' }}
        continue-on-error: true
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: |
          cat comment.md >> "$GITHUB_STEP_SUMMARY"
          gh pr comment "$NUMBER" --body-file comment.md --edit-last --create-if-none

  newest-releases:
    if: github.event_name != 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: requirements-dev.txt
      - run: pip install -r requirements-dev.txt -e .

      # The old side is what is installed. A package with no version is its newest release.
      - name: What would an upgrade break?
        run: >-
          seqcheck compare my_trainer/data.py:Collator trl.sft trl.dpo
          --new trl --new transformers --new accelerate
          --out results --markdown results/summary.md

      - name: Do our imports and calls still bind?
        if: ${{ !cancelled() }}
        run: seqcheck calls my_trainer --against trl --against transformers --json results/calls.json

      # `report` exits 1 for faults that the upgrade did not bring, so it does not decide the job.
      - name: Write the page
        if: ${{ !cancelled() }}
        continue-on-error: true
        run: seqcheck report results/*.json --html results/report.html --junit results/junit.xml

      - name: Write the job summary
        if: ${{ !cancelled() && hashFiles('results/summary.md') != '' }}
        run: cat results/summary.md >> "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: seqcheck
          path: results
