import sys

from aiotf._cli import main

sys.exit(main())
