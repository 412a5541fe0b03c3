"""TRL's SFT under the guard. The search shows that the guard leaves the gradient as it is."""

from trl import SFTTrainer

import seqcheck


class Guarded(SFTTrainer):
    def train(self, *args, **kwargs):
        with seqcheck.guard(self, every=1, on_failure="raise") as guard:
            output = super().train(*args, **kwargs)
        passed = {result.rule for result in guard.report.results if result.status == "passed"}
        if guard.report.exit_code or "shift-exactly-once" not in passed:
            raise AssertionError(f"The guard did not check the job: {guard.report.results}")
        return output
