from trunkline_cli.main import main

main()
