"""Takes a model through seeded random steps.

Hypothesis's state machines would shrink a failure, but their examples are so much alike that two
hundred of them never had two tasks in slots at once.
"""

import random
from inspect import getmembers


def step(when=lambda model: True, **choices):
    """Marks a method as a step. Each keyword has the values that its argument can take."""

    def mark(method):
        method.when, method.choices = when, choices
        return method

    return mark


def walk(model_type, seed, length):
    """Calls the step `start`, then others, with `check` after each, and at last `finish`."""
    rng, model, taken = random.Random(seed), model_type(), []
    steps = [method for _, method in getmembers(model_type) if hasattr(method, "choices")]
    steps.remove(model_type.start)
    # With only some of the steps, a walk gets far in what those do, before another undoes it.
    steps = rng.sample(steps, rng.randint(len(steps) // 3, len(steps)))

    def take(method):
        arguments = {name: rng.choice(values) for name, values in method.choices.items()}
        taken.append(f"{method.__name__}({arguments})")
        method(model, **arguments)
        model.check()

    try:
        take(model_type.start)
        for _ in range(length):
            if possible := [method for method in steps if method.when(model)]:
                take(rng.choice(possible))
        model.finish()
    except Exception as error:
        error.add_note("\n".join([f"Seed {seed} took these steps:", *taken]))
        raise
