"""The object families that are rendered for training, and their sampling weights."""

from collections.abc import Callable
from dataclasses import dataclass

from training.families import craft, creatures, cycles, household, road
from training.model import MeshBuilder


@dataclass(frozen=True)
class Family:
    name: str  # stored in the cached shards
    make_mesh: Callable[[MeshBuilder], None]  # adds one random object of the family to the builder
    weight: float  # relative sampling probability


FAMILIES = [
    Family("car", road.make_car, 15),
    Family("bus", road.make_bus, 9),
    Family("lorry", road.make_lorry, 3),
    Family("tractor", road.make_tractor, 1.5),
    Family("train", road.make_train, 1.5),
    Family("airliner", craft.make_airliner, 6),
    Family("light_aircraft", craft.make_light_aircraft, 5),
    Family("fighter", craft.make_fighter, 3),
    Family("helicopter", craft.make_helicopter, 1.5),
    Family("boat", craft.make_boat, 2.5),
    Family("bicycle", cycles.make_bicycle, 11),
    Family("motorbike", cycles.make_motorbike, 4),
    Family("chair", household.make_chair, 8),
    Family("office_chair", household.make_office_chair, 2.5),
    Family("armchair", household.make_armchair, 4),
    Family("sofa", household.make_sofa, 2.5),
    Family("screen", household.make_screen, 2),
    Family("appliance", household.make_appliance, 2.5),
    Family("shoe", household.make_shoe, 1.5),
    Family("quadruped", creatures.make_quadruped, 9),
    Family("bird", creatures.make_bird, 3),
    Family("fish", creatures.make_fish, 1.5),
    Family("person", creatures.make_person, 3),
]
