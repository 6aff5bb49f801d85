from warmturn.cli.main import main

main()
