from samebits._cli import main

main()
