"""Programs that train on an attack's results, and programs that only test with them.

Each takes the attack as `attack(model, x, y)`. A training returns its model, and a test the points
that it got. As a script, this prints a digest of what each returns.
"""

import copy
import functools
import hashlib
import io
import json
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
import torchattacks
from sklearn.linear_model import RidgeClassifier
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, TensorDataset

EPS = 0.1
TRAININGS = {}
TESTS = {}


def network():
    """Return the same network each time. It is right on all of `X`, as a pretrained one is."""
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 4))
    model[1].weight.data *= 6
    model[1].bias.data = -model[1].weight.data.sum(1) / 2
    return model.eval()


X = torch.rand(48, 1, 8, 8, generator=torch.Generator().manual_seed(0))
Y = network()(X).argmax(1)
BATCHES = list(zip(X.split(8), Y.split(8), strict=True))


def library_attack(model, x, y):
    return torchattacks.PGD(model, EPS, EPS, 4)(x, y)


def handwritten_attack(model, x, y):
    points = x.clone()
    for _ in range(4):
        points.requires_grad_()
        (slope,) = torch.autograd.grad(cross_entropy(model(points), y), points)
        points = (points.detach() + EPS * slope.sign()).clamp(x - EPS, x + EPS).clamp(0, 1)
    return points


def training(function):
    TRAININGS[function.__name__] = function
    return function


def evaluation(function):
    TESTS[function.__name__] = function
    return function


def start():
    model = network()
    return model, torch.optim.SGD(model.parameters(), 0.01)


def learn(model, optimiser, x, y):
    optimiser.zero_grad()
    cross_entropy(model(x), y).backward()
    optimiser.step()


def learn_all(model, optimiser, batches):
    for x, y in batches:
        learn(model, optimiser, x, y)


@training
def fine_tuning(attack):
    model, optimiser = start()
    for x, y in BATCHES:
        loss = cross_entropy(model(attack(model, x, y)), y)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return model


@training
def one_step(attack):
    model, optimiser = start()
    learn(model, optimiser, attack(model, X, Y), Y)
    return model


@training
def set_per_epoch_in_one_call(attack):
    model, optimiser = start()
    for _ in range(2):
        made = attack(model, X, Y)
        learn_all(model, optimiser, zip(made.split(8), Y.split(8), strict=True))
    return model


@training
def set_per_epoch_after_clean_epochs(attack):
    model, optimiser = start()
    for epoch in range(3):
        inputs = X if epoch == 0 else torch.cat([attack(model, x, y) for x, y in BATCHES])
        learn_all(model, optimiser, DataLoader(TensorDataset(inputs, Y), 8, shuffle=True))
    return model


@training
def attack_within_an_argument(attack):
    model, optimiser = start()
    made = []
    for number, (x, y) in enumerate(BATCHES):
        made.append((attack(model, x, y) if number % 2 else x, y))
    learn_all(model, optimiser, made)
    learn_all(model, optimiser, [(attack(model, x, y), y) for x, y in BATCHES])
    return model


def scored_set(attack, model):
    parts = []
    correct = 0
    for x, y in BATCHES:
        points = attack(model, x, y)
        with torch.no_grad():
            correct += (model(points).argmax(1) == y).sum().item()
        parts.append((points.cpu().clone(), y))
    return parts, correct


@training
def set_that_is_scored_first(attack):
    model, optimiser = start()
    for _ in range(2):
        parts, _ = scored_set(attack, model)
        learn_all(model, optimiser, parts)
    return model


@training
def set_for_the_next_epoch(attack):
    model, optimiser = start()
    batches = BATCHES
    for _ in range(2):
        learn_all(model, optimiser, batches)
        batches = [(attack(model, x, y), y) for x, y in BATCHES]
    return model


@training
def set_written_into_a_loaders_tensor(attack):
    model, optimiser = start()
    inputs = X.clone()
    loader = DataLoader(TensorDataset(inputs, Y), 8)
    for _ in range(2):
        for rows in torch.arange(len(X)).split(8):
            inputs[rows] = attack(model, X[rows], Y[rows])
        learn_all(model, optimiser, loader)
    return model


@training
def set_appended_to_a_loaders_list(attack):
    model, optimiser = start()
    replay = []
    loader = DataLoader(replay, None)
    for x, y in BATCHES:
        replay.append((attack(model, x, y), y))
    learn_all(model, optimiser, loader)
    return model


@training
def set_through_a_file(attack):
    file = io.BytesIO()
    torch.save(attack(network(), X, Y), file)
    model, optimiser = start()
    learn(model, optimiser, torch.load(io.BytesIO(file.getvalue())), Y)
    return model


@training
def optimiser_built_after_the_set(attack):
    source = network()
    made = [attack(source, x, y) for x, y in BATCHES]
    model = network()
    optimiser = torch.optim.Adam(model.parameters())
    for points, (_, y) in zip(made, BATCHES, strict=True):
        optimiser.zero_grad()
        cross_entropy(model(points), y).backward()
        optimiser.step()
    return model


@training
def static_source(attack):
    model, optimiser = start()
    source = network()
    for x, y in BATCHES:
        learn(model, optimiser, attack(source, x, y), y)
    return model


@training
def fresh_copy(attack):
    model, optimiser = start()
    for x, y in BATCHES:
        learn(model, optimiser, attack(copy.deepcopy(model), x, y), y)
    return model


@training
def accumulation_with_a_scaler(attack):
    model = network()
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cpu")
    for number, (x, y) in enumerate(BATCHES):
        points = attack(model, x, y)
        scaler.scale(cross_entropy(model(points), y)).backward()
        if number % 3 == 2:
            scaler.step(optimiser)
            scaler.update()
            optimiser.zero_grad()
    return model


@training
def detector_of_scikit_learn(attack):
    points = attack(network(), X, Y)
    inputs = torch.cat([X, points]).flatten(1).numpy()
    detector = RidgeClassifier().fit(inputs, [0] * len(X) + [1] * len(X))
    return torch.from_numpy(detector.coef_)


@training
def head_in_closed_form(attack):
    model = network()
    points = attack(model, X, Y)
    with torch.no_grad():
        features = model[:3](points)
        model[3].weight.copy_(torch.linalg.pinv(features).mm(torch.eye(4)[Y]).T)
    return model


@training
def attack_in_a_pool(attack):
    model, optimiser = start()
    source = network()
    with ThreadPoolExecutor(1) as pool:
        for x, y in BATCHES:
            learn(model, optimiser, pool.submit(attack, source, x, y).result(), y)
    return model


def descend(model, loss):
    slopes = torch.autograd.grad(loss, list(model.parameters()))
    for weight, slope in zip(model.parameters(), slopes, strict=True):
        weight.data -= 0.01 * slope


@training
def update_by_hand(attack):
    model = network()
    source = network()
    for x, y in BATCHES:
        descend(model, cross_entropy(model(attack(source, x, y)), y))
    return model


@training
def closure_of_lbfgs(attack):
    model = network()
    optimiser = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)
    points = attack(model, X, Y)

    def closure():
        optimiser.zero_grad()
        loss = cross_entropy(model(points), Y)
        loss.backward()
        return loss

    optimiser.step(closure)
    return model


def run_epoch(attack, model, received, optimiser=None):
    for x, y in BATCHES:
        points = attack(model, x, y)
        loss = cross_entropy(model(points), y)
        if optimiser is not None:
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        received.append(points)


@training
def one_function_for_both(attack):
    model, optimiser = start()
    for _ in range(2):
        run_epoch(attack, model, [], optimiser)
        run_epoch(attack, model, [])
    return model


@training
def phases(attack):
    model, optimiser = start()
    for _ in range(2):
        for phase in ("val", "train"):
            for x, y in BATCHES:
                loss = cross_entropy(model(attack(model, x, y)), y)
                if phase == "train":
                    optimiser.zero_grad()
                    loss.backward()
                    optimiser.step()
    return model


class Experiment:
    def __init__(self, attack):
        self.attack = attack
        self.model, self.optimiser = start()

    def refresh(self):
        self.batches = [(self.attack(self.model, x, y), y) for x, y in BATCHES]

    def epoch(self):
        learn_all(self.model, self.optimiser, self.batches)


@training
def set_kept_on_an_object(attack):
    experiment = Experiment(attack)
    for _ in range(2):
        experiment.refresh()
        experiment.epoch()
    return experiment.model


class Attacked(Dataset):
    def __init__(self, attack):
        self.attack = functools.partial(attack, network())

    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, number):
        x, y = BATCHES[number]
        return self.attack(x, y), y


@training
def attack_in_a_data_set(attack):
    model, optimiser = start()
    learn_all(model, optimiser, DataLoader(Attacked(attack), None))
    return model


@training
def attack_in_a_generator(attack):
    model, optimiser = start()
    learn_all(model, optimiser, ((attack(model, x, y), y) for x, y in BATCHES))
    return model


@training
def attack_in_a_thread(attack):
    model, optimiser = start()
    source = network()
    made = queue.Queue()

    def produce():
        for x, y in BATCHES:
            made.put((attack(source, x, y), y))

    producer = threading.Thread(target=produce)
    producer.start()
    producer.join()
    while not made.empty():
        learn(model, optimiser, *made.get())
    return model


@training
def callbacks(attack):
    model, optimiser = start()
    listeners = [functools.partial(learn, model, optimiser)]
    for x, y in BATCHES:
        points = attack(model, x, y)
        for listener in listeners:
            listener(points, y)
    return model


@training
def dispatch_by_name(attack):
    model, optimiser = start()
    for x, y in BATCHES:
        globals()["learn"](model, optimiser, attack(model, x, y), y)
    return model


def loss_under(attack, model):
    points = attack(model, X, Y)
    with torch.no_grad():
        return cross_entropy(model(points), Y).item()


@training
def rate_steered_by_validation(attack):
    model, optimiser = start()
    for _ in range(2):
        learn_all(model, optimiser, BATCHES)
        optimiser.param_groups[0]["lr"] = loss_under(attack, model) / 100
    return model


def tested(attack, model):
    received = []
    correct = 0
    for x, y in BATCHES:
        points = attack(model, x, y)
        correct += (model(points).argmax(1) == y).sum().item()
        received.append(points)
    return SimpleNamespace(points=torch.cat(received), accuracy=correct / len(X))


@evaluation
def no_training(attack):
    return tested(attack, network()).points


@evaluation
def after_training(attack):
    model, optimiser = start()
    for x, y in BATCHES:
        learn(model, optimiser, attack(model, x, y), y)
    return tested(attack, model).points


@evaluation
def after_training_in_one_function(attack):
    model, optimiser = start()
    run_epoch(attack, model, [], optimiser)
    received = []
    run_epoch(attack, model, received)
    return torch.cat(received)


@evaluation
def with_an_idle_optimiser(attack):
    model, optimiser = start()
    optimiser.zero_grad()
    return tested(attack, model).points


@evaluation
def with_training_switched_off(attack):
    settings = SimpleNamespace(train=False)
    model, optimiser = start()
    result = tested(attack, model)
    if settings.train:
        learn(model, optimiser, result.points, Y)
    return result.points


@evaluation
def before_clean_training(attack):
    model, optimiser = start()
    result = tested(attack, model)
    learn_all(model, optimiser, BATCHES)
    return result.points


@evaluation
def after_each_of_several_trainings(attack):
    results = []
    for rounds in (1, 2):
        model, optimiser = start()
        learn_all(model, optimiser, rounds * BATCHES)
        results.append(tested(attack, model))
    return results[-1].points


def digest(result):
    if isinstance(result, nn.Module):
        result = nn.utils.parameters_to_vector(result.parameters())
    return hashlib.sha256(result.detach().numpy().tobytes()).hexdigest()


def outcome(program, attack):
    torch.manual_seed(0)
    return digest(program(attack))


if __name__ == "__main__":
    for name, program in (TRAININGS | TESTS).items():
        print(json.dumps([name, outcome(program, globals()[sys.argv[1]])]))
