"""BigEarthNet's bands, countries and classes."""

SIZE = 120
BANDS = {  # side in pixels; mean and deviation of v2's training split, as ConfigILM gives them
    "B01": (20, 361.08, 575.07),
    "B02": (120, 438.37, 607.03),
    "B03": (120, 614.06, 603.30),
    "B04": (120, 588.41, 684.57),
    "B05": (60, 942.84, 738.43),
    "B06": (60, 1769.93, 1100.46),
    "B07": (60, 2049.55, 1275.81),
    "B08": (120, 2193.29, 1369.37),
    "B8A": (60, 2235.56, 1356.54),
    "B09": (20, 2241.46, 1316.39),
    "B11": (60, 1568.23, 1070.16),
    "B12": (60, 997.73, 813.53),
}
DEFAULT_BANDS = tuple(band for band, (side, _, _) in BANDS.items() if side >= 60)
COUNTRIES = (
    *("Austria", "Belgium", "Finland", "Ireland", "Kosovo"),
    *("Lithuania", "Luxembourg", "Portugal", "Serbia", "Switzerland"),
)

_AGRICULTURE = (
    "Land principally occupied by agriculture, with significant areas of natural vegetation"
)
_MERGED = {  # the 19 classes in the order of Sumbul et al., and v1's classes that each takes in
    "Urban fabric": ("Continuous urban fabric", "Discontinuous urban fabric"),
    "Industrial or commercial units": (),
    "Arable land": ("Non-irrigated arable land", "Permanently irrigated land", "Rice fields"),
    "Permanent crops": (
        *("Vineyards", "Fruit trees and berry plantations", "Olive groves"),
        "Annual crops associated with permanent crops",
    ),
    "Pastures": (),
    "Complex cultivation patterns": (),
    _AGRICULTURE: (),
    "Agro-forestry areas": (),
    "Broad-leaved forest": (),
    "Coniferous forest": (),
    "Mixed forest": (),
    "Natural grassland and sparsely vegetated areas": (
        *("Natural grassland", "Sparsely vegetated areas"),
    ),
    "Moors, heathland and sclerophyllous vegetation": (
        *("Moors and heathland", "Sclerophyllous vegetation"),
    ),
    "Transitional woodland, shrub": ("Transitional woodland/shrub",),
    "Beaches, dunes, sands": (),
    "Inland wetlands": ("Inland marshes", "Peatbogs"),
    "Coastal wetlands": ("Salt marshes", "Salines"),
    "Inland waters": ("Water courses", "Water bodies"),
    "Marine waters": ("Coastal lagoons", "Estuaries", "Sea and ocean"),
}
CLASSES = tuple(_MERGED)
V1_CLASSES: dict[str, int | None] = {
    **{old: new for new, name in enumerate(CLASSES) for old in _MERGED[name] or (name,)},
    **dict.fromkeys(["Road and rail networks and associated land", "Port areas", "Airports"]),
    **dict.fromkeys(["Mineral extraction sites", "Dump sites", "Construction sites"]),
    **dict.fromkeys(["Green urban areas", "Sport and leisure facilities"]),
    **dict.fromkeys(["Bare rock", "Burnt areas", "Intertidal flats"]),
}
"""Each of the 43 classes' place among the 19, or None if it has none."""
