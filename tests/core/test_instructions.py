"""Tests that a function's instructions have the same form in each release of Python."""

from ioaf_adapters.core.bytecode.instructions import instructions_of, jump_targets, parameters_of


def update(log, key, value, *rest, scale=1, **options):
    log.totals[key] += value
    for item in rest:
        if item:
            log.note(item, value, scale=scale)


def test_each_operation_has_one_name():
    names = [instruction.name for instruction in instructions_of(update.__code__)]
    assert names.count("INPLACE_OP") == 1
    assert names.count("BINARY_SUBSCR") == 1
    assert names.count("LOAD_ATTR") == 2
    assert names.count("CALL") == 1
    assert "JUMP" in names


def test_each_variable_is_loaded_by_an_instruction_of_its_own():
    loaded = [
        step.argument for step in instructions_of(update.__code__) if step.name == "LOAD_FAST"
    ]
    assert loaded == ["log", "key", "value", "rest", "item", "log", "item", "value", "scale"]


def test_each_jump_leads_to_an_instruction_that_is_listed():
    long_loop = "for item in items:\n    if item:\n" + "        total += item\n" * 300 + "pass"
    instructions = instructions_of(compile(long_loop, "<loop>", "exec"))
    assert jump_targets(instructions) <= {instruction.offset for instruction in instructions}


def test_starred_parameters_are_listed_on_request():
    assert parameters_of(update.__code__) == ("log", "key", "value", "scale")
    assert parameters_of(update.__code__, with_starred=True)[4:] == ("rest", "options")
