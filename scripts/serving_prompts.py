"""Prompts for bench_serving.py: REPORTED for published results, TUNING for development.

The speech is Lincoln's, and some texts come from Python's library. The rest are model-written.
"""

import colorsys
import heapq
import json
import sysconfig
import textwrap
from inspect import getsource

LETTER = """\
Dear Ms Okafor,

Thank you for your letter of 3 March about the damp in the rear bedroom of Flat 4. Our surveyor \
visited the building last week and found that a gutter above the window had come away from the \
wall, so that rain was running down the brickwork. The gutter will be replaced on Tuesday, and \
the wall will then need about a month to dry. After that we will strip the stained plaster, treat \
the surface and repaint the room at our own expense. In the meantime we can lend you a \
dehumidifier, and we will take the cost of running it off your rent. Please tell the office which \
mornings suit you, and keep the receipts for anything that was damaged."""

CODE = '''\
def summarise(orders, tax_rate):
    """Total each customer's orders, largest first."""
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["quantity"] * order["unit_price"]
        if order["discount"]:
            amount -= amount * order["discount"]
        customer = order["customer"]
        totals[customer] = totals.get(customer, 0) + amount * (1 + tax_rate)
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    return [(customer, round(amount, 2)) for customer, amount in ranked]'''

ARTICLE = """\
A canal lock lifts a boat without any pump. The chamber has a gate at each end, and each gate has \
small sliding doors, called paddles, below the waterline. A boat going uphill enters through the \
lower gate, which is then closed behind it. When the upper paddles are opened, water flows in \
from the higher stretch of the canal until the two levels are equal. Only then can the upper gate \
be moved, because even a few centimetres of difference press it shut with great force. Every \
passage sends one chamber of water down the hill, so the summit of a canal must be fed by \
reservoirs, and in a dry summer boats are asked to share locks."""

RECORDS = """\
[{"id": 101, "name": "Harbour Lights", "city": "Bergen", "seats": 42, "open": true},
 {"id": 102, "name": "The Copper Pot", "city": "Leeds", "seats": 28, "open": false},
 {"id": 103, "name": "Casa Limón", "city": "Valencia", "seats": 65, "open": true},
 {"id": 104, "name": "Night Market", "city": "Taipei", "seats": 120, "open": true}]"""

STORY = """\
The ferry was late, and by the time Ines reached the island the only light came from the bakery. \
She had the key in her coat pocket, wrapped in the solicitor's letter, but no idea which of the \
grey houses it belonged to. The baker listened, wiped his hands and pointed up the lane. Her aunt \
had bought one loaf every morning for thirty years, he said, and had never once mentioned a \
niece. Ines thanked him and climbed on through the rain. The door opened more easily than she had \
expected. On the kitchen table stood two cups, and one of them was still warm."""

SPEECH = """\
Four score and seven years ago our fathers brought forth on this continent, a new nation, \
conceived in Liberty, and dedicated to the proposition that all men are created equal. Now we are \
engaged in a great civil war, testing whether that nation, or any nation so conceived and so \
dedicated, can long endure. We are met on a great battle-field of that war. We have come to \
dedicate a portion of that field, as a final resting place for those who here gave their lives \
that that nation might live. It is altogether fitting and proper that we should do this."""

TEXTS = [LETTER, CODE, ARTICLE, RECORDS, STORY, SPEECH]


def _group_by_benchmark(
    editing: dict[str, str], prose: dict[str, str], other: dict[str, str]
) -> dict[str, dict[str, str]]:
    return {"editing": editing, "prose": prose, "draft": prose | other}


REPORTED = _group_by_benchmark(
    editing={
        "letter": f"Rewrite this letter, changing Tuesday to Friday and nothing else.\n\n{LETTER}",
        "code": f"Rename the variable `totals` to `sums`. Give the whole function.\n\n{CODE}",
        "comments": f"Add comments to this function.\n\n{getsource(colorsys.rgb_to_hsv)}",
        "quote": f"Repeat the following text word for word.\n\n{SPEECH}",
        "json": f"Give this JSON again, with the seats of id 102 changed to 30.\n\n{RECORDS}",
        "spelling": f"Correct any spelling mistakes, and give the full text.\n\n{STORY}",
    },
    prose={
        "story": "Write a story about a lighthouse keeper who receives a parcel meant for another.",
        "science": "Explain in detail why the sky is blue by day and red at sunset.",
        "advice": "I am moving to a city where I know nobody. How should I spend my first month?",
        "essay": "Write an essay on whether towns should replace car parks with gardens.",
    },
    other={
        "program": "Write a Python function that merges two sorted lists, and explain it.",
        "sums": "A train goes 210 km in 3 hours, then 90 km in 2. Find its mean speed, in steps.",
    },
)

_PATHS = json.dumps({name: f"/opt/app/{name}" for name in sysconfig.get_path_names()}, indent=2)

TUNING = _group_by_benchmark(
    editing={
        "code": f"Rename `prefix` to `margin` here.\n\n{getsource(textwrap.indent)}",
        "grammar": f"Fix any errors of grammar in this text.\n\n{heapq.__about__[:900]}",
        "quote": f"Copy out this passage exactly.\n\n{ARTICLE}",
        "json": f"In this JSON, replace /opt/app with /srv. Give all of it.\n\n{_PATHS}",
    },
    prose={
        "history": "Describe how the printing press changed life in Europe.",
        "letter": "Write a long letter to a friend about a walk in the hills that went wrong.",
        "recipe": "How do I make a good vegetable soup? Go through it from the start.",
    },
    other={"program": "Write a Python class for a stack with a size limit, and show its use."},
)
