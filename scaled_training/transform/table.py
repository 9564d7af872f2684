"""The operator table of docs/operators.md: `python -m scaled_training.transform.table` prints it."""

from .registry import RULES, Family


def operator_table() -> str:
    lines = ["| Family | What it does | Primitives |", "|---|---|---|"]
    for family in Family:
        names = sorted(name for name, facts in RULES.items() if facts.family is family)
        if family is not Family.CUSTOM:
            lines.append(f"| {family.name.title()} | {family.value} | {', '.join(f'`{name}`' for name in names)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(operator_table())
