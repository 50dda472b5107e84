"""`python -m fused_moe`."""

import sys

from fused_moe.cli.main import main

sys.exit(main())
