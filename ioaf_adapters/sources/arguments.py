"""Declares the arguments that name a model and its data, and that say how to read them."""

import argparse
from fractions import Fraction
from typing import Any

LAYOUTS = ("stored", "NCHW", "NHWC", "flat")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the positional arguments MODEL and DATA, and the options that `opened` reads."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="file.py:function or module:function, which returns the model; or FILE.keras, "
        "timm:NAME, hf:NAME or robustbench:NAME",
    )
    parser.add_argument(
        "data",
        metavar="DATA",
        help="an npz with x and y; a folder with a folder of images for each class; or "
        "file.py:function, which returns (x, y), a Dataset or a DataLoader",
    )
    _add_model_options(parser.add_argument_group("how the model runs"))
    _add_data_options(parser.add_argument_group("how the data is read"))


def words_for_reading(options: argparse.Namespace) -> list[str]:
    """Return MODEL, DATA and those of the given options that change what is read."""
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    defaults = vars(parser.parse_args(["MODEL", "DATA"]))
    words = [options.model, options.data]
    for name, default in defaults.items():
        value = getattr(options, name)
        if value == default or name in ("model", "data", "device", "batch_size"):
            continue
        flag = "--" + name.replace("_", "-")
        if isinstance(value, list):
            value = ",".join(map(str, value))
        words.append(flag if value is True else f"{flag}={value}")
    return words


def _add_model_options(group: Any) -> None:
    group.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    group.add_argument(
        "--batch-size",
        type=count,
        metavar="N",
        help="the most inputs that the model gets at once (default: 256, or fewer if they are "
        "large)",
    )
    group.add_argument(
        "--mean",
        type=_numbers,
        metavar="R,G,B",
        help="subtract this from each channel inside the model, so that eps stays in pixels",
    )
    group.add_argument("--std", type=_numbers, metavar="R,G,B", help="then divide by this")
    group.add_argument(
        "--model-dir",
        default="models",
        metavar="FOLDER",
        help="where RobustBench keeps its weights (default: %(default)s)",
    )


def _add_data_options(group: Any) -> None:
    group.add_argument(
        "--samples",
        type=count,
        metavar="N",
        help="take the first N samples, or a fixed random choice if they are sorted by class",
    )
    group.add_argument(
        "--keys", type=_keys, metavar="X,Y", help="the names of the inputs and of the labels"
    )
    group.add_argument(
        "--classes",
        metavar="HOW",
        help="how the folders' names give the classes: numbers, sorted, or a text file whose "
        "first line names class 0, and so on",
    )
    group.add_argument(
        "--divide-by",
        type=count,
        metavar="N",
        help="divide the inputs by N (default: 255 for images and uint8, and otherwise 1)",
    )
    group.add_argument(
        "--layout",
        choices=LAYOUTS,
        help="the order of axes in which the model takes images (default: the one that it accepts)",
    )
    group.add_argument(
        "--resize", type=count, metavar="N", help="resize each image's shorter side to N pixels"
    )
    group.add_argument(
        "--crop",
        type=count,
        metavar="N",
        help="cut out each image's central N by N pixels (default: as many as --resize)",
    )
    group.add_argument(
        "--no-resize",
        action="store_true",
        help="leave out the resizing and cropping that the model's library would do",
    )


def count(text: str) -> int:
    """Parse an option's value that counts something, and is 1 or more."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


def _numbers(text: str) -> list[float]:
    try:
        return [float(Fraction(part)) for part in text.split(",")]
    except (ValueError, ZeroDivisionError, OverflowError):
        message = f"{text!r} is not one number, or one for each channel"
        raise argparse.ArgumentTypeError(message) from None


def _keys(text: str) -> list[str]:
    keys = [key.strip() for key in text.split(",")]
    if len(keys) != 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not two names, such as x_test,y_test")
    return keys
