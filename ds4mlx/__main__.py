import sys

from ds4mlx.cli import main

sys.exit(main())
