"""Random event classes as source code, changes to them, and values of them.

It shares no code with the contracts package. A field keeps its number (`f3`) through every
change, which is how `same` knows where a value should arrive.
"""

import copy
import dataclasses
import itertools
import re
import sys
import types
import uuid
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import msgspec

PRELUDE = """\
from dataclasses import dataclass
from datetime import *
from decimal import Decimal
from enum import Enum, Flag
from typing import *
from uuid import UUID
import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType
from eventbus import Event
T = TypeVar("T")
"""
INTS = [0, 1, -1, 2, 3, 5, 6, 10, 11, 12, -7, 100, 1001, 2**40]
FLOATS = [0.0, 1.0, -1.0, 0.5, -0.25, 2.0, 10.0, 10.5, 12.0, 1e20, 1 / 7]
TEXTS = ["", "a", "b", "7", "abc", "true", "é and more", "a much longer text than the others"]
MOMENT = datetime(2031, 5, 6, 7, 8, 9, 10)  # noqa: DTZ001
SCALARS = {
    "bool": [True, False],
    "int": INTS,
    "Annotated[int, Meta(ge=0)]": [n for n in INTS if n >= 0],
    "Annotated[int, Meta(gt=0, le=10)]": list(range(1, 11)),
    "Annotated[int, Meta(ge=0, lt=2)]": [0, 1],
    "Annotated[int, Meta(multiple_of=2)]": [n * 2 for n in INTS],
    "Annotated[int, Meta(multiple_of=6)]": [n * 6 for n in INTS],
    "float": FLOATS,
    "Annotated[float, Meta(ge=0)]": [n for n in FLOATS if n >= 0],
    "Annotated[float, Meta(gt=0, lt=10)]": [0.001, 0.5, 1.0, 9.999],
    "Decimal": [Decimal(n) for n in ("0", "1", "-2.50", "1e25", "1234567890.123456789012")],
    "str": TEXTS,
    "Annotated[str, Meta(min_length=1)]": TEXTS[1:],
    "Annotated[str, Meta(max_length=3)]": TEXTS[:5],
    "Annotated[str, Meta(max_length=10)]": TEXTS[:7],
    "bytes": [b"", b"\x00\xff", b"twelve bytes"],
    "Annotated[bytes, Meta(max_length=2)]": [b"", b"a", b"ab"],
    "UUID": [uuid.UUID(int=2**127 + 12345678901234567890)],
    "datetime": [MOMENT, MOMENT.replace(tzinfo=UTC)],
    "Annotated[datetime, Meta(tz=True)]": [MOMENT.replace(tzinfo=UTC)],
    "Annotated[datetime, Meta(tz=False)]": [MOMENT],
    "date": [MOMENT.date()],
    "time": [time(1, 2, 3), time(1, 2, 3, 4, tzinfo=UTC)],
    "timedelta": [timedelta(0), timedelta(days=-400, microseconds=1)],
    "Any": [None, True, 3, -1, 2.5, "abc", [], [1, "a", None], {}, {"k": [1]}],
}
KEYS = {
    "str": ["k", "7", "other"],
    "int": [1, -2, 3],
    "date": [date(2031, 1, d) for d in (1, 2, 3)],
}
DEFAULTS = {"bool": ["True", "False"], "int": ["0", "5"], "str": ['""', '"a"'], "float": ["0.5"]}
MEMBERS = (["a", "b", "abc", "7"], [0, 1, 2, 12])
STYLES = ["struct"] * 4 + ["dataclass", "TypedDict", "NamedTuple", "array", "generic"]


@dataclass(eq=False)
class Node:
    """A type. Its kind is one of SCALARS, or the name of a kind of container."""

    kind: str
    inner: list["Node"] = field(default_factory=list)
    nullable: bool = False
    name: str = ""
    members: list = field(default_factory=list)
    lengths: tuple[int, int | None] = (0, None)
    style: str = ""
    options: dict = field(default_factory=dict)
    # As a field of a class:
    field_name: str = ""
    wire_name: str = ""
    default: str = ""

    def walk(self):
        yield self
        for each in self.inner:
            yield from each.walk()


class Generator:
    def __init__(self, random):
        self.random = random
        self.numbers = itertools.count(1)

    def event(self):
        root = self.cls(0, "struct")
        root.name = "Root"
        return root

    def type(self, depth):
        choice = self.random.choice
        kinds = ["scalar"] * 5 + ["choices"] * 2 + ["union"]
        if depth < 3:
            kinds += ["class"] * 3 + ["list", "list", "set", "tuple", "dict", "tagged"]
        node = Node(kind := choice(kinds))
        if kind == "scalar":
            node.kind = choice([*SCALARS, "int", "int", "str", "str", "bool"])
        elif kind == "choices":
            node.kind, node.name = choice(["Literal", "Enum", "Enum", "Flag"]), self.name()
            pool = [1, 2, 4] if node.kind == "Flag" else choice(MEMBERS)
            node.members = self.random.sample(pool, self.random.randint(1, 3))
        elif kind == "class":
            node = self.cls(depth, choice(STYLES))
        elif kind == "tagged":
            style = choice(["struct", "struct", "array"])
            node.inner = [self.tagged(depth, style) for _ in range(2)]
        elif kind == "union":
            node.inner = [Node(choice(["int", "bool", "float"])), Node(choice(["str", "date"]))]
            if choice([True, False]):
                node.inner.append(Node("list", [Node(choice(["int", "str"]))]))
        elif kind == "set":
            node.inner = [Node(choice(["int", "str"]))]
        elif kind == "tuple":
            node.inner = [self.type(depth + 1) for _ in range(self.random.randint(1, 2))]
        else:
            node.inner, node.style = [self.type(depth + 1)], choice(list(KEYS))
        node.nullable = self.random.random() < 0.2
        return node

    def name(self):
        return f"C{next(self.numbers)}"

    def cls(self, depth, style):
        node = Node("class", name=self.name(), style=style)
        node.inner = [self.field(depth + 1, style) for _ in range(self.random.randint(1, 3))]
        if style == "struct":
            for option in ("omit_defaults", "forbid_unknown_fields"):
                node.options[option] = self.random.random() < 0.15
            if self.random.random() < 0.2:
                node.inner.append(self.named(Node("self", name=node.name if depth else "Root")))
        return node

    def tagged(self, depth, style):
        node = self.cls(depth + 1, style)
        node.options["tag"] = node.name.lower()
        return node

    def field(self, depth, style):
        node = self.named(self.type(depth))
        if self.random.random() < 0.5:
            node.default = self.default(node, style)
        return node

    def named(self, node):
        node.field_name = f"f{next(self.numbers)}_name"
        return node

    def default(self, node, style):
        if style == "TypedDict" or (style == "struct" and self.random.random() < 0.2):
            return "UNSET"
        choices = DEFAULTS.get(node.kind, []) + ["None"] * node.nullable
        if node.kind == "list" and style == "struct" and not node.lengths[0]:
            choices = [*choices, "[]"]
        return self.random.choice(choices or [""])

    def mutate(self, root, change):
        """A changed copy, or None if the change fits nowhere in this event."""
        for _ in range(10):
            new = copy.deepcopy(root)
            changed = change(self, self.random.choice(list(new.walk())), new)
            if changed and source(new) != source(root):
                return new
        return None


def add_field(g, node, root):
    if node.kind == "class":
        node.inner.insert(g.random.randint(0, len(node.inner)), g.field(2, node.style))
        return True
    return False


def rename_field(g, node, root):
    if node.kind == "class":
        chosen = g.random.choice(node.inner)
        suffix = g.random.choice(["_other", "Name"])
        name = chosen.field_name.partition("_")[0] + suffix
        if node.style == "struct" and g.random.random() < 0.5:
            # In Python only, or on the wire only.
            names = g.random.sample([name, chosen.field_name], 2)
            chosen.field_name, chosen.wire_name = names
        else:
            chosen.field_name = name
        return True
    return False


def reorder(g, node, root):
    g.random.shuffle(node.inner)
    return node.kind in ("class", "tuple", "tagged")


def retype(g, node, root):
    if node is root or node.kind == "self" or is_member(node, root):
        return False
    new = g.type(2)
    vars(node).update(vars(new), field_name=node.field_name, wire_name=node.wire_name)
    return True


def change_scalar(g, node, root):
    if node.kind not in SCALARS or is_member(node, root):
        return False
    base = re.search(r"(Annotated\[)?(\w+)", node.kind)[2]
    related = [kind for kind in SCALARS if re.search(rf"\b{base}\b", kind)]
    node.kind = g.random.choice(g.random.choice([related, list(SCALARS)]))
    node.default = node.default if node.default in ("None", "UNSET") else ""
    return True


def toggle_null(g, node, root):
    node.nullable = not node.nullable
    node.default = "" if node.default == "None" else node.default
    return node is not root and not is_member(node, root)


def change_default(g, node, root):
    if node.kind == "class":
        chosen = g.random.choice(node.inner)
        chosen.default = g.random.choice(["", g.default(chosen, node.style)])
        return True
    return False


def change_members(g, node, root):
    if node.members:
        pool = [1, 2, 4] if node.kind == "Flag" else MEMBERS[isinstance(node.members[0], int)]
        node.members = g.random.sample(pool, g.random.randint(1, 3))
        if node.kind != "Flag":
            node.kind = g.random.choice(["Literal", "Enum"])
    elif node.kind == "tagged":
        node.inner.append(g.tagged(2, node.inner[0].style))
    elif node.kind == "union":
        node.inner.pop(g.random.randrange(len(node.inner)))
    elif "tag" in node.options:
        node.options["tag"] += "x"
    return bool(node.inner or node.members)


def change_container(g, node, root):
    if node.kind in ("list", "dict"):
        node.lengths = g.random.choice([(0, None), (1, None), (0, 1), (2, 2)])
        node.style, node.default = g.random.choice(list(KEYS)), ""
    elif node.kind == "set" or (node.kind == "tuple" and len(node.inner) == 1):
        node.kind = "list"
    elif node.kind == "tagged":
        vars(node).update(vars(node.inner[0]), field_name=node.field_name, wire_name="")
    return not is_member(node, root)


def change_style(g, node, root):
    if node.kind != "class" or node is root or "tag" in node.options:
        return False
    if any(each.kind == "self" for each in node.inner):
        return False
    node.style, node.options = g.random.choice([*STYLES, "dict"]), {}
    if node.style == "dict":
        node.kind, node.style, node.inner = "dict", "str", node.inner[:1]
    for each in node.inner:
        each.default, each.wire_name = g.default(each, node.style) if each.default else "", ""
    return True


def change_option(g, node, root):
    option = g.random.choice(["omit_defaults", "forbid_unknown_fields", "rename"])
    node.options[option] = "camel" if option == "rename" else not node.options.get(option)
    return node.kind == "class" and node.style in ("struct", "array")


def is_member(node, root):
    parents = (each for each in root.walk() if each.kind in ("union", "tagged", "set"))
    return any(node in parent.inner for parent in parents)


# Each pair is judged both ways, so adding a field also tests removing one.
CHANGES = [
    *(add_field, rename_field, reorder, retype, change_scalar, toggle_null, change_default),
    *(change_members, change_container, change_style, change_option),
]


def source(root):
    lines = []
    _annotation(root, lines)
    return "\n".join(lines)


def load(root):
    """The module that declares the event, as `Root`."""
    module = sys.modules[name] = types.ModuleType(name := f"random_events_{uuid.uuid4().hex}")
    try:
        exec(PRELUDE + source(root), vars(module))
        # Resolves the forward references while the module can still be found.
        msgspec.json.Decoder(module.Root)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _annotation(node, lines):
    inner = [_annotation(each, lines) for each in node.inner]
    text = node.kind
    if node.kind == "class":
        text = _declare(node, inner, lines)
    elif node.kind == "self":
        text = f'list["{node.name}"]'
    elif node.kind == "Literal":
        text = f"Literal{node.members}"
    elif node.members:
        members = {f"m{index}": value for index, value in enumerate(node.members)}
        lines.append(f"{node.name} = {node.kind}({node.name!r}, {members})")
        text = node.name
    elif node.kind in ("union", "tagged"):
        text = f"Union[{', '.join(inner)}]"
    elif node.kind in ("list", "set", "tuple", "dict"):
        text = f"{node.kind}[{', '.join([node.style] * (node.kind == 'dict') + inner)}]"
        if node.lengths != (0, None):
            least, most = node.lengths
            text = f"Annotated[{text}, Meta(min_length={least}, max_length={most})]"
    return f"Optional[{text}]" if node.nullable else text


def _fields(node):
    """In the order declared: only keyword-only classes may have defaults anywhere."""
    positional = node.style in ("NamedTuple", "array")
    return sorted(node.inner, key=lambda each: positional and bool(each.default))


def _declare(node, annotations, lines):
    options = {"kw_only": True, "array_like": node.style == "array", **node.options}
    listed = ", ".join(f"{name}={value!r}" for name, value in options.items() if value)
    bases = {"dataclass": "", "generic": f"Struct, Generic[T], {listed}"}.get(
        node.style, node.style
    )
    if node.name == "Root":
        bases = f'Event, aggregate="order", name="order.placed", {listed}'
    elif node.style in ("struct", "array"):
        bases = f"Struct, {listed}"
    lines += ["@dataclass(kw_only=True)"] * (node.style == "dataclass")
    lines.append(f"class {node.name}({bases}):")
    for each in _fields(node):
        text = annotations[node.inner.index(each)]
        if node.style == "generic" and each is node.inner[0]:
            text = "T"
        value = each.default
        if value == "UNSET" and node.style == "TypedDict":
            text, value = f"NotRequired[{text}]", ""
        elif value == "UNSET":
            text = f"Union[{text}, UnsetType]"
        if each.wire_name:
            value = f"msgspec.field(name={each.wire_name!r}, {value and 'default='}{value})"
        lines.append(f"    {each.field_name}: {text}{value and ' = '}{value}")
    return f"{node.name}[{annotations[0]}]" if node.style == "generic" else node.name


def value_of(node, module, random, keys, classes=(), depth=0):
    """`keys` are more keys for a dictionary of text, such as the reader's field names."""

    def of(inner):
        return value_of(inner, module, random, keys, classes, depth + 1)

    if node.nullable and random.random() < 0.25:
        return None
    if node.kind in SCALARS:
        return random.choice(SCALARS[node.kind])
    if node.kind == "Flag":
        chosen = random.sample(node.members, random.randint(0, len(node.members)))
        return getattr(module, node.name)(sum(chosen))
    if node.members:
        chosen = random.choice(node.members)
        return chosen if node.kind == "Literal" else getattr(module, node.name)(chosen)
    if node.kind in ("union", "tagged"):
        return of(random.choice(node.inner))
    if node.kind == "tuple":
        return tuple(map(of, node.inner))
    if node.kind == "self":
        (owner,) = {each for each in classes if each.name == node.name}
        owner = dataclasses.replace(owner, nullable=False)
        classes = [each for each in classes if each.name != node.name]
        return [of(owner) for _ in range(random.randint(0, 1 if depth < 5 else 0))]
    if node.kind == "class":
        classes = (*classes, node)
        given = [each for each in node.inner if not each.default or random.random() < 0.7]
        return getattr(module, node.name)(**{each.field_name: of(each) for each in given})
    count = random.randint(node.lengths[0], node.lengths[1] or 3)
    if node.kind == "dict":
        pool = KEYS[node.style] + (keys if node.style == "str" else [])
        return {key: of(node.inner[0]) for key in random.sample(pool, count)}
    items = [of(node.inner[0]) for _ in range(count)]
    return set(items) if node.kind == "set" else items


def same(written, read, optional_keys=()):
    """Whether a handler that gets `read` has been told what `written` said.

    `optional_keys` are the numbers of the reader's fields that a TypedDict may lack.
    """

    def alike(first, second):
        return same(first, second, optional_keys)

    if written is msgspec.UNSET or read is msgspec.UNSET:
        return written is msgspec.UNSET
    ours, theirs = _by_number(written), _by_number(read)
    if isinstance(read, dict):
        theirs = {number: msgspec.UNSET for number in optional_keys if number in ours} | theirs
    if not all(alike(ours[number], theirs[number]) for number in ours.keys() & theirs.keys()):
        return False
    if _is_array(written) and _is_array(read):
        if isinstance(read, set):
            in_order = isinstance(written, set) or len(_items(written)) <= 1
            return in_order and all(any(alike(w, r) for r in read) for w in _items(written))
        if ours and theirs:
            pairs = zip(ours.items(), theirs.items(), strict=False)
            return all(alike(w, r) for (m, w), (n, r) in pairs if m not in theirs and n not in ours)
        lengths_agree = bool(theirs) or len(_items(written)) == len(read)
        return lengths_agree and all(map(alike, _items(written), _items(read)))
    if isinstance(written, dict) and isinstance(read, dict) and not ours and not theirs:
        return all(map(alike, written.values(), read.values()))
    if _is_object(written) or _is_object(read):
        return _is_object(written) and _is_object(read)
    return _same_scalar(written, read)


def optional_keys(root):
    dictionaries = [node for node in root.walk() if node.style == "TypedDict"]
    return _by_number({each.field_name: None for node in dictionaries for each in node.inner})


def _same_scalar(written, read):
    if isinstance(written, bytes) or isinstance(read, bytes):
        return written == read
    written, read = msgspec.to_builtins([written, read])
    if written == read or str(written) == str(read):
        return True
    try:
        return Decimal(str(written)) == Decimal(str(int(read) if read in (0, 1) else read))
    except (ArithmeticError, TypeError):
        return False


def _by_number(value):
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    elif dataclasses.is_dataclass(value):
        value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    names = value.items() if isinstance(value, dict) else ()
    return {found[0]: item for name, item in names if (found := re.match(r"f\d+", str(name)))}


def _is_array(value):
    is_struct = isinstance(value, msgspec.Struct) and value.__struct_config__.array_like
    return is_struct or isinstance(value, list | tuple | set)


def _is_object(value):
    is_class = isinstance(value, msgspec.Struct | dict) or dataclasses.is_dataclass(value)
    return is_class and not _is_array(value)


def _items(value):
    if not isinstance(value, msgspec.Struct):
        return list(value)
    tag = value.__struct_config__.tag
    return [tag] * (tag is not None) + list(msgspec.structs.astuple(value))
