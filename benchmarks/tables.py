"""Printing results as Markdown."""


def print_table(title, rows):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(c) for c in columns] for row in rows)]
    print(f"\n### {title}\n")
    for line in lines:
        print("|", " | ".join("" if cell is None else str(cell) for cell in line), "|", flush=True)
