from promptweir.cli import main

main()
