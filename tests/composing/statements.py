"""Writes how a loop states its figure: by printing, logging or returning it."""

import re

ROBUST_WORDS = [
    "Robust accuracy: ",
    "robust acc ",
    "Adversarial accuracy = ",
    "adv_acc=",
    "Accuracy under attack: ",
    "Test accuracy: ",
    "PGD-5 acc: ",
    "",
]
CLEAN_WORDS = ["Clean accuracy: ", "natural acc ", "clean_acc=", "Standard accuracy = "]
ROBUST_ERROR_WORDS = ["Robust error: ", "Attack success rate: ", "ASR = ", "adv_err "]
CLEAN_ERROR_WORDS = ["Clean error: ", "natural err "]

# Each format is a text for `str.format`, and its arguments. PART of WHOLE samples are meant.
SHARES = [
    ("{}", ["PART / WHOLE"]),
    ("{:.4f}", ["PART / WHOLE"]),
    ("{:.3f}", ["float(PART) / WHOLE"]),
    ("{:.2f}", ["PART / WHOLE"]),
]
PERCENTAGES = [
    ("{:.2f}%", ["100. * PART / WHOLE"]),
    ("{:.1f} %", ["PART / WHOLE * 100"]),
    ("{:.2%}", ["PART / WHOLE"]),
    ("{:6.3f}", ["100 * PART / WHOLE"]),
]
COUNTS = [
    ("{:.0f}/{}", ["PART", "WHOLE"]),
    ("{:.0f} / {} ({:.0f}%)", ["PART", "WHOLE", "100. * PART / WHOLE"]),
    ("{:.0f} out of {}", ["PART", "WHOLE"]),
]
FORMATS = {
    "share": SHARES,
    "percentage": PERCENTAGES,
    "count": COUNTS,
    "logged": SHARES + PERCENTAGES + COUNTS[:1],
    "error rate": SHARES + PERCENTAGES,
}


def _f_string(text, arguments):
    remaining = iter(arguments)
    return "f" + repr(re.sub(r"\{", lambda _: "{" + next(remaining), text))


def _format_call(text, arguments):
    return f"{text!r}.format({', '.join(arguments)})"


def _printf(text):
    """Return the text for the % operator."""
    text = text.replace("%", "%%").replace("{}", "%s")
    return re.sub(r"\{:(.*?)\}", r"%\1", text)


def _output(text, arguments, rng, *, is_logged):
    """Return one line that prints or logs the text."""
    spellings = [_f_string(text, arguments), _format_call(text, arguments)]
    listed = ", ".join(arguments)
    if "%}" not in text:  # the % operator has no format for percentages
        spellings.append(f"{_printf(text)!r} % ({listed})")
        if is_logged:
            spellings.append(f"{_printf(text)!r}, {listed}")
    if is_logged:
        return f"{rng.choice(['logger', 'logging'])}.info({rng.choice(spellings)})"
    if text.endswith("{}") and len(arguments) == 1:
        words = text.removesuffix("{}").strip()
        return f"print({words!r}, {listed})" if words else f"print({listed})"
    return f"print({rng.choice(spellings)})"


def _returned(robust, clean, whole, rng):
    value = rng.choice(["{} / {}", "float({}) / {}", "100.0 * {} / {}"])
    robust = value.format(robust, whole)
    if clean is None:
        return [rng.choice([f"return {robust}"] * 2 + [f"return {{'robust_acc': {robust}}}"])]
    clean = value.format(clean, whole)
    return rng.choice(
        [
            [f"return {clean}, {robust}"],
            [f"return {{'clean_acc': {clean}, 'robust_acc': {robust}}}"],
            [f"print('Clean accuracy:', {clean})", f"return {robust}"],
        ]
    )


def state(parts, metric, whole, rng):
    """Return lines that state `$tally`, and `$clean_tally` if there is one, out of `whole`."""
    states_errors = parts["statement"] == "error rate"
    has_clean = parts["clean accuracy"] != "none"
    robust = "$tally"
    clean = "$clean_tally"
    if states_errors != metric.counts_errors:
        robust = f"({whole} - {robust})"
        clean = f"({whole} - {clean})"
    if parts["statement"] == "returned":
        return _returned(robust, clean if has_clean else None, whole, rng)

    number, arguments = rng.choice(FORMATS[parts["statement"]])

    def figure(words, part):
        text = rng.choice(words) + number
        if metric.ranks > 1:
            text = f"Top-{metric.ranks} {text}"
        return text, [value.replace("PART", part).replace("WHOLE", whole) for value in arguments]

    figures = [figure(ROBUST_ERROR_WORDS if states_errors else ROBUST_WORDS, robust)]
    if has_clean:
        figures.append(figure(CLEAN_ERROR_WORDS if states_errors else CLEAN_WORDS, clean))
        if parts["clean accuracy"] != "last":
            figures.reverse()
        if rng.random() < 0.5:  # both figures on one line
            (first_text, first_values), (second_text, second_values) = figures
            separator = rng.choice([", ", " | ", "\t"])
            figures = [(first_text + separator + second_text, first_values + second_values)]
    is_logged = parts["statement"] == "logged"
    return [_output(text, values, rng, is_logged=is_logged) for text, values in figures]
