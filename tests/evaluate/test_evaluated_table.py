"""The table of `ioaf evaluate`, against the exact accuracy of a linear model."""

import json
import shlex

import numpy as np
import pytest
import timm
import torch
from evaluating import COMMAND, evaluate, evaluations, linear_layer, set_up, truly_robust
from subjects import save_photos, write

import ioaf_adapters as ioaf
from ioaf_adapters import cli
from ioaf_adapters.evaluator import chunks


def verify(*arguments):
    return cli.main(["verify", "proof.npz", *arguments, "--device", "cpu"])


def best_known(evaluation):
    others = evaluation.records.get("other_attacks", [None] * evaluation.samples)
    pairs = zip(evaluation.records["repaired"], others, strict=True)
    return sum(own if other is None else min(own, other) for own, other in pairs)


@pytest.mark.parametrize(
    ("rows", "chunk_size"),
    [(range(40), 100), ([*range(20), 3, 3, *range(20)], 14), ([0, 1, 2, 2, 3], 1)],
    ids=["one chunk", "chunks with the same samples", "chunks of one sample"],
)
def test_each_eps_has_one_exact_row_and_a_proof(project, capsys, rows, chunk_size):
    x, y = set_up(project, rows)
    arguments = ["--eps", "8/255", "2/255", "--chunk-size", chunk_size, "--proof", "proof.npz"]
    assert evaluate(*arguments, "--check") == 0
    table = capsys.readouterr().out
    correct = (linear_layer()(x.flatten(1)).argmax(1) == y).float()
    for evaluation, levels in zip(evaluations(), [2, 8], strict=True):
        robust = truly_robust(x, y, levels / 255)
        assert evaluation.records["repaired"] == robust
        assert evaluation.records["clean"] == correct.tolist()
        assert evaluation.accuracy.repaired == pytest.approx(np.mean(robust))
        gained = sum(evaluation.records["best_point"]) - sum(robust)
        assert sum(step.gain for step in evaluation.repair) == gained
        messages = [finding.message for finding in evaluation.findings]
        assert messages in (
            [],
            [f"A stronger attack broke {gained:.0f} more of the {len(x)} samples."],
        )
        row = next(line for line in table.splitlines() if f"eps={levels}/255" in line)
        assert "exact.py:Linear" in row
        assert f"{np.mean(robust):.1%}" in row
    assert not list(project.glob("*.progress"))

    assert verify("exact.py:Linear", "digits.npz") == 0
    assert capsys.readouterr().out.count("the claim holds") == 2
    assert verify("models.py:adversarial", "digits.npz") == 1


def test_the_last_line_has_a_command_that_verifies_the_proof(project, capsys):
    x, y = set_up(project, range(10))
    np.savez("digits.npz", a=(255 * x).round(), b=y)
    reading = ["--keys", "a,b", "--divide-by", 255, "--mean", -0.01, "--no-resize", "--samples", 6]
    task = ["--eps", 0.05, "--reject", "exact.py:detector"]
    assert evaluate(*reading, *task, "--proof", "my proof.npz") == 0
    _, _, command = capsys.readouterr().err.partition("To check it, run: ioaf ")
    assert cli.main(shlex.split(command)) == 0


def test_one_chunk_gives_what_repair_gives(project):
    x, y = set_up(project, range(16))
    command = ["evaluate", "models.py:standard", "digits.npz", "--device", "cpu"]
    assert (
        evaluate("--eps", 1.5, "--norm", "l2", "--budget", 100, "--seed", 3, command=command) == 0
    )
    model = ioaf.zoo.load("standard")
    repaired = ioaf.repair(model, x[:, None], y, eps=1.5, norm="L2", budget=100, seed=3)
    assert evaluations()[0].records == repaired.report.evaluations[0].records


@pytest.mark.parametrize(
    "words",
    [
        ["--eps", "0.01", "0.02", *COMMAND[1:]],
        [*COMMAND[1:], "--eps", "0.02,0.01"],
        [*COMMAND[1:], "--eps", "0.01,", "0.02", "--bounds", "-1", "1"],
        ["--eps=0.02", *COMMAND[1:], "--eps", "1/100", "--eps", "0.02"],
    ],
)
def test_several_eps_may_be_given_in_any_way(project, words):
    set_up(project, range(2))
    assert evaluate(*words, "--budget", 0, command=["evaluate"]) == 0
    assert [evaluation.eps for evaluation in evaluations()] == [0.01, 0.02]


@pytest.mark.parametrize("task", [[], ["--bounds", "none"], ["--reject", "exact.py:detector"]])
def test_a_larger_ball_counts_the_examples_of_a_smaller_one(project, monkeypatch, task):
    set_up(project, range(20))

    def failing_at_the_larger_eps(model, x, y, *, eps, **arguments):
        result = ioaf.repair(model, x, y, eps=eps if eps < 0.04 else 1e-6, **arguments)
        object.__setattr__(result.report.evaluations[0], "eps", eps)
        return result

    monkeypatch.setattr(chunks, "repair", failing_at_the_larger_eps)
    assert evaluate("--eps", 0.03, 0.05, "--proof", "proof.npz", "--check", *task) == 1
    smaller, larger = evaluations()
    assert sum(larger.records["repaired"]) > best_known(larger) == best_known(smaller)
    assert larger.verdict == "unreliable"
    detector = task if "--reject" in task else []
    assert verify("exact.py:Linear", "digits.npz", *detector) == 0


def test_a_chunk_of_hard_samples_does_not_make_the_whole_invalid(project):
    x, y = set_up(project, range(1000))
    is_right = linear_layer()(x.flatten(1)).argmax(1) == y
    set_up(project, torch.cat([is_right.nonzero()[:40, 0], (~is_right).nonzero()[:20, 0]]))
    assert evaluate("--eps", 0.01, "--chunk-size", 20, "--proof", "proof.npz", "--check") == 0
    assert verify("exact.py:Linear", "digits.npz") == 0


def test_pictures_come_from_any_chunk_and_keep_their_samples(project):
    x, y = set_up(project, range(100))
    is_right = linear_layer()(x.flatten(1)).argmax(1) == y
    survives = torch.tensor(truly_robust(x, y, 0.02)).bool()
    rows = torch.cat([survives.nonzero()[:6, 0], (is_right & ~survives).nonzero()[:6, 0]])
    x, y = set_up(project, rows)
    np.savez("digits.npz", x=x[:, None], y=y)
    assert evaluate("--eps", 0.02, "--chunk-size", 6, "--pictures") == 0
    pictures = evaluations()[0].pictures
    assert any(picture.sample >= 6 for picture in pictures)
    assert all(picture.label == y[picture.sample] for picture in pictures)


def test_certified_flags_follow_their_samples(project):
    x, y = set_up(project, range(30))
    flags = np.array(truly_robust(x, y, 0.04), bool)
    np.save("flags.npy", flags)
    arguments = ["--eps", 0.02, "--certified", "flags.npy", "--samples", 20, "--chunk-size", 7]
    assert evaluate(*arguments) == 0
    (evaluation,) = evaluations()
    assert evaluation.certified == pytest.approx(flags[:20].mean())
    assert evaluation.records["repaired"] == truly_robust(x, y, 0.02)[:20]

    np.save("flags.npy", np.ones(30, bool))
    assert evaluate(*arguments) == 0
    assert "certificate-broken" in evaluations()[0].finding_codes


def test_one_hot_labels_and_tags_are_both_read(project):
    x, y = set_up(project, range(12))
    np.savez("digits.npz", x=x, y=np.eye(10)[y])
    assert evaluate("--eps", 0.02) == 0
    assert evaluations()[0].records["repaired"] == truly_robust(x, y, 0.02)

    tags = (linear_layer()(x.flatten(1)) > 0).int()
    np.savez("digits.npz", x=x, y=tags)
    assert evaluate("--eps", 1e-4) == 0
    assert evaluations()[0].records["label"] == ["".join(map(str, row)) for row in tags.tolist()]
    assert evaluations()[0].accuracy.clean == 1


def test_the_report_holds_no_text_of_the_command_line_and_stdout_only_the_table(project, capsys):
    set_up(project, range(4))
    write(project / "secret" / "net.py", "from exact import Linear\nprint('loading')")
    (project / "digits.npz").rename("secret/patients.npz")
    command = ["evaluate", "secret/net.py:Linear", "secret/patients.npz"]
    assert evaluate("--eps", 0.01, "--name", "Ours", "-o", "out.json", command=command) == 0
    assert "loading" not in capsys.readouterr().out
    stored = json.dumps(ioaf.Report.load("out.json").to_dict())
    assert "Ours" in stored
    assert "secret" not in stored
    assert "patients" not in stored


@pytest.mark.download
@pytest.mark.costly
def test_a_model_of_timm_on_a_folder_of_photos(project):
    save_photos(project / "photos", timm.data.ImageNetInfo().index_to_label_name, count=3)
    subject = ["timm:resnet18.a1_in1k", "photos"]
    assert evaluate(*subject, "--eps", "4/255", "--proof", "proof.npz", command=["evaluate"]) == 0
    (evaluation,) = evaluations()
    assert evaluation.accuracy.clean > evaluation.accuracy.repaired == 0
    assert verify(*subject) == 0
