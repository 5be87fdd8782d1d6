"""Copies the deployment files that come with the package, and gives them secrets of their own."""

import secrets
import shutil
from pathlib import Path

from gradvitals_protocol.keys import Keys, new_token

_IGNORED = "secrets/\nkubernetes/secret.env\ndist/\n"


def init_deploy(folder: Path) -> None:
    """Raises `OSError`, and overwrites nothing."""
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty")
    local = shutil.ignore_patterns("secrets", "dist")
    shutil.copytree(
        Path(__file__).with_name("deploy"), folder, ignore=local, copy_function=shutil.copyfile, dirs_exist_ok=True
    )
    for path in folder.rglob("*"):  # whatever the umask, each container's own user must read them
        path.chmod(0o755 if path.is_dir() else 0o644)
    keys = Keys(new_token())
    values = {"token": keys.token, "read-credential": keys.read_credential}
    (folder / "kubernetes/secret.env").chmod(0o600)
    (folder / "kubernetes/secret.env").write_text("".join(f"{name}={value}\n" for name, value in values.items()))
    # The folder keeps other users out. Its files are mounted one by one, and each container has a user of its own.
    (folder / "secrets").mkdir(0o700)
    for name, value in (values | {"grafana-password": secrets.token_hex(12)}).items():
        (folder / "secrets" / name).write_text(value + "\n")
        (folder / "secrets" / name).chmod(0o644)
    (folder / ".gitignore").write_text(_IGNORED)
