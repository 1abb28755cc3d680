"""`python -m cump demo | doctor | top`."""

import sys

from cump._cli import main

if __name__ == "__main__":
    sys.exit(main())
