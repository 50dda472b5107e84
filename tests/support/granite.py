"""A real model, and a text to run it on."""

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = """A river rarely runs straight for long. Where the current meets a slight bend, the water on the outer
side moves faster and wears the bank away, while the slower water on the inner side drops its sand
and gravel. Over many years the bend grows into a wide loop. During a flood the river may cut across
the narrow neck of that loop and take the shorter path, leaving behind a curved lake that slowly
fills with reeds and mud. Farmers have always valued such plains, because each flood spreads fresh
soil over the fields. Engineers, on the other hand, have spent centuries trying to hold rivers in
place with walls and dams.

def mean(values):
    if not values:
        raise ValueError('no values')
    return sum(values) / len(values)

Der Zug nach Berlin faehrt um acht Uhr ab. If it covers 300 kilometres in two hours, its average
speed is 150 kilometres per hour."""
