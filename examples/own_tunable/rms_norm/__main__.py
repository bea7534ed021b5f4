"""An application: `python -m rms_norm ROWS WIDTH`. Without a GPU, set TRITON_INTERPRET=1."""

import json
import sys

import torch

from rms_norm.kernel import choose, rms_norm

x = torch.randn(*map(int, sys.argv[1:]), device="cuda" if torch.cuda.is_available() else "cpu")
torch.testing.assert_close(rms_norm(x), torch.nn.functional.rms_norm(x, x.shape[1:], eps=1e-6))
print(json.dumps(choose(x)._asdict()))
