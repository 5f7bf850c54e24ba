from eventbus import Event


class Step(Event, aggregate="walk", key="walker", name="walk.step"):
    walker: str | None
    number: int = 0
    padding: str = ""


class Hop(Event, aggregate="hop", key="walker", name="hop.made"):
    walker: str
    number: int = 0
