import sys

from layerclock._cli.main import main

sys.exit(main())
