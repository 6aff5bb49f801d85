"""Teams files, in which each team's key is `key-` and its name."""

import tomli_w


def teams_file(folder, *names, **fields_by_name):
    teams = {name: {} for name in names} | fields_by_name
    tables = [tomli_w.dumps({"name": name, "keys": [f"key-{name}"]} | fields) for name, fields in teams.items()]
    folder.mkdir(exist_ok=True)
    path = folder / "teams.toml"
    path.write_text("\n[[teams]]\n".join(["format-version = 1\n", *tables]))
    return path


def key_of(team):
    return {"Authorization": f"Bearer key-{team}"}
