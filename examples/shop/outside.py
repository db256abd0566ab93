"""Stand-ins for the shop's other systems. They keep their files in the folder SHOP_DATA, by default the current one."""

import os
from pathlib import Path

SHELVES = {"kettle": "A1", "teapot": "A2", "mug": "B1"}


def _file(name: str) -> Path:
    return Path(os.environ.get("SHOP_DATA", "."), f"shop-{name}.log")


def append(name: str, line: str) -> None:
    with _file(name).open("a", encoding="utf-8") as file:
        file.write(f"{line}\n")


def lines(name: str) -> list[str]:
    return _file(name).read_text(encoding="utf-8").splitlines() if _file(name).exists() else []


def send_mail(address: str, order_id: str) -> None:
    """The server at busy.example turns away the first three tries of each mail."""
    append("mail-tries", order_id)
    if address.endswith("@busy.example") and lines("mail-tries").count(order_id) <= 3:
        raise ConnectionError("451 busy.example is busy, try again later")
    append("mail", order_id)


def shelf_of(sku: str) -> str | None:
    return SHELVES.get(sku) or ("C1" if sku in lines("catalogue") else None)
