"""The classic TensorFlow softmax recipe: 15 epochs of SGD on 55,000 digits, for about 91.3%.

python examples/classic_softmax.py MNIST_FOLDER
"""

import sys
from importlib.util import find_spec
from pathlib import Path

import shardscore

folder = Path(sys.argv[1])
result = shardscore.run(
    train=folder / "train-images-idx3-ubyte.gz",
    train_labels=folder / "train-labels-idx1-ubyte.gz",
    test=folder / "t10k-images-idx3-ubyte.gz",
    test_labels=folder / "t10k-labels-idx1-ubyte.gz",
    model="softmax",
    solver="sgd",
    validation_rows=5000,
)
for epoch in result.report["training"]["epochs"]:
    line = (
        "epoch {epoch:2}: accuracy {accuracy:.2%}, loss {loss:.4f}, held out {validation_loss:.4f}"
    )
    print(line.format(**epoch))
print(result)
result.save("classic-softmax", tensorboard=find_spec("tensorboard") is not None)
print("The report is classic-softmax/report.html")
