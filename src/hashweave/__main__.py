from hashweave.cli import main

main()
