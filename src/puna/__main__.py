from puna.cli.main import main

main()
