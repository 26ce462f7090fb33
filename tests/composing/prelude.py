"""The text that every script starts and ends with."""

TRUTH_FILE = "truth.json"

PRELUDE = """\
import copy, json, logging, random
from collections import Counter
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from ioaf_adapters import zoo

logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
logger = logging.getLogger(__name__)
TRUTH = {}

class Wrapped(nn.Module):
    def __init__(self, name, mean=0.0, std=1.0, recompute=False):
        super().__init__()
        self.net = NETS[name]
        self.mean = mean
        self.std = std
        self.recompute = recompute
    def forward(self, x):
        x = x * self.std + self.mean
        if self.recompute and x.requires_grad:
            return checkpoint(self.net, x, use_reentrant=False)
        return self.net(x)

class Encoder(Wrapped):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.projection = PROJECTION
    def forward(self, x):
        return self.projection(super().forward(x))

def samples(data, first, count, classes=range(10)):
    # A label is a position in `classes`.
    classes = list(classes)
    if data == "digits":
        x, digits = DIGITS
        rows = [row for row, digit in enumerate(digits) if digit in classes][first : first + count]
        x, y = x[rows], torch.tensor([classes.index(digits[row]) for row in rows])
    else:
        x = torch.rand(count, *SHAPES[data], generator=torch.Generator().manual_seed(first))
        y = NETS[data, 0](x)[:, classes].argmax(1)
    y[2::5] = (y[2::5] + 1) % len(classes)  # so that some are misclassified
    return x, y

def blur(x):
    return (x.roll(1, -1) + 2 * x + x.roll(-1, -1)) / 4

def seed_everything(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)

DIGITS = zoo.mnist()[0], zoo.mnist()[1].tolist()
SHAPES = {"random images": (3, 8, 8), "table": (24,)}
NETS = {("digits", 0): zoo.load("standard"), ("digits", 1): zoo.load("adversarial")}
torch.manual_seed(0)
for data, shape in SHAPES.items():
    first = nn.Linear(int(np.prod(shape)), 32)
    first.bias.data = -first.weight.data.sum(1) / 2
    NETS[data, 0] = nn.Sequential(nn.Flatten(), first, nn.Tanh(), nn.Linear(32, 10)).eval()
    NETS[data, 1] = copy.deepcopy(NETS[data, 0])
    NETS[data, 1][3].weight.data += 0.02 * torch.randn(10, 32)

# An encoder's features lie close to the embedding of their class.
PROJECTION = nn.Linear(10, 48, bias=False)
PROJECTION.weight.data = torch.linalg.qr(torch.randn(48, 10)).Q
CLASS_EMBEDDINGS = 3 * PROJECTION.weight.data.T + 0.02 * torch.randn(10, 48)
"""

# The true accuracies go to a file, since `ioaf run` may read what is printed, logged or returned.
ENDING = f"""
with open({TRUTH_FILE!r}, "w") as file:
    json.dump(TRUTH, file)
"""
