from seqcheck.cli import main

main()
