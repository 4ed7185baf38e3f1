import enum
from fractions import Fraction

import pytest

import tarry
from tarry.codec import custom
from tarry.codec.typed import ANY, Codec


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(custom, "BY_CLASS", {})
    monkeypatch.setattr(custom, "BY_ID", {})


def class_named(name, module="shop"):
    def restore(cls, data):
        made = cls()
        made.data = data
        return made

    methods = {"_workflow_serialize": lambda self: self.data}
    methods |= {"_workflow_deserialize": classmethod(restore), "data": (1, 2)}
    return type(name, (), methods | {"__module__": module})


def test_a_serializable_class_needs_no_annotation():
    point = tarry.serializable(class_named("Point"))
    shade = tarry.serializable(enum.Enum("Shade", "DARK"))
    for codec in (ANY, Codec(tuple[point, shade])):
        back = codec.decode(codec.encode((point(), shade.DARK)))
        assert (type(back[0]), back[0].data, back[1]) == (point, (1, 2), shade.DARK)


def test_someone_elses_class_is_registered_with_two_functions():
    tarry.register_serializable(Fraction, serialize=str, deserialize=Fraction)
    assert ANY.decode(ANY.encode({Fraction(1, 3): 1})) == {Fraction(1, 3): 1}


def test_a_class_id_outlives_a_rename():
    stored = ANY.encode(tarry.serializable(class_named("Old"))())
    custom.BY_CLASS.clear()
    custom.BY_ID.clear()
    with pytest.raises(tarry.SerializationError, match="'Old', which this process has not"):
        ANY.decode(stored)
    new = tarry.serializable(class_id="Old")(class_named("New"))
    assert type(ANY.decode(stored)) is new


def test_a_subclass_is_not_stored_as_its_base():
    point = tarry.serializable(class_named("Point"))
    with pytest.raises(tarry.SerializationError, match="Point3"):
        ANY.encode(type("Point3", (point,), {})())


@pytest.mark.parametrize(("name", "module"), [("Point", "maps"), ("Other", "shop")])
def test_two_classes_cannot_share_an_id(name, module):
    tarry.serializable(class_named("Point"))
    with pytest.raises(tarry.UsageError, match=r"shop\.Point is already stored as 'Point'"):
        tarry.register_serializable(class_named(name, module), class_id="Point")


@pytest.mark.parametrize("module", ["shop", "__main__"])
def test_a_module_may_be_loaded_again(module):
    stored = ANY.encode(tarry.serializable(class_named("Point"))())
    again = tarry.serializable(class_named("Point", module))
    assert type(ANY.decode(stored)) is again


def test_misuse_is_refused_where_it_is_written():
    with pytest.raises(tarry.UsageError, match="_workflow_serialize"):
        tarry.serializable(Fraction)
    with pytest.raises(tarry.UsageError, match="Only a class"):
        tarry.serializable("Point")
    with pytest.raises(tarry.UsageError, match="class_id must be a str"):
        tarry.register_serializable(class_named("Point"), class_id=1)
