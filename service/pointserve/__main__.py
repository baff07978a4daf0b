from pointserve.cli import main

main()
