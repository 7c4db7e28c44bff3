"""Writes made-up customers' messages, each with its ticket: python write_tickets.py FILE [ROWS]"""

import json
import random
import sys
from pathlib import Path

THINGS = "kettle", "lamp", "backpack", "keyboard", "tent", "blender", "watch", "chair", "printer"
MESSAGES = {
    "billing": [
        "I was charged twice for order {order}.",
        "The invoice for order {order} shows the wrong price for the {thing}.",
        "You took more from my card than the {thing} costs, see order {order}.",
    ],
    "shipping": [
        "Order {order} has not arrived.",
        "Where is my {thing}? The tracking for order {order} has not moved for days.",
        "The courier left order {order} at the wrong house.",
    ],
    "repairs": [
        "The {thing} from order {order} is broken.",
        "My {thing} stopped working after a week. It was order {order}.",
        "There is a crack in the {thing} that came with order {order}.",
    ],
    "returns": [
        "I want to send back the {thing} from order {order}.",
        "Order {order}: I changed my mind about the {thing}. How do I return it?",
        "Please send me a return label for order {order}.",
    ],
}
URGENCIES = {
    "high": ["This is urgent.", "I need an answer today!", "Please hurry."],
    "low": ["No hurry.", "Whenever you have time.", ""],
}
GREETINGS = "Hello,", "Hi!", "Good morning.", "", ""


def ticket(dice):
    team, priority = dice.choice([*MESSAGES]), dice.choice([*URGENCIES])
    order = dice.randrange(1000, 10_000)
    message = dice.choice(MESSAGES[team]).format(order=order, thing=dice.choice(THINGS))
    said = " ".join([dice.choice(GREETINGS), message, dice.choice(URGENCIES[priority])]).strip()
    answer = f"team: {team}\norder: {order}\npriority: {priority}"
    return {
        "messages": [{"role": "user", "content": said}, {"role": "assistant", "content": answer}]
    }


if __name__ == "__main__":
    dice, rows = random.Random(0), int(sys.argv[2]) if sys.argv[2:] else 170
    Path(sys.argv[1]).write_text("".join(json.dumps(ticket(dice)) + "\n" for _ in range(rows)))
