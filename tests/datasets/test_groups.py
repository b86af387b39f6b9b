import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from poolbench import InputError
from poolbench.datasets.cache import decode
from poolbench.datasets.splits import Split, draw
from poolbench.plugin import Data, Part


def images(count):
    return np.random.default_rng(0).integers(0, 256, (count, 3, 3), dtype=np.uint8)


def data(labels=None, names=(), groups=None, **columns):
    """By default 96 images, in runs of 4 that have one class."""
    labels = np.arange(96) // 4 % 2 if labels is None else np.asarray(labels)
    classes = [f"c{label}" for label in range(labels.max() + 1)]
    return decode(Data(classes, Part(images(len(labels)), labels, groups), names=names, columns=columns))


def runs(length):
    return [str(index // length) for index in range(96)]


def apart(groups, parts):
    return all(not set(groups[a]) & set(groups[b]) for a, b in itertools.combinations(parts, 2))


@settings(max_examples=10)
@given(st.integers(0, 1000), st.sampled_from([0.1, 0.2, 0.35, 0.5]), st.sampled_from([None, 0.6]), st.booleans())
def test_no_group_straddles_any_drawn_split(seed, share, subset, mixed):
    random = np.random.default_rng(seed)
    groups = random.permutation(np.repeat(np.arange(60), random.integers(1, 9, 60)))
    labels = random.integers(0, 3, len(groups)) if mixed else groups % 3
    decoded = data(labels, groups=groups)
    for split, fold in ((Split(test=share, subset=subset, test_subset=subset), None), (Split(folds=3), seed % 3)):
        parts = draw(decoded, split, 0.1, seed, fold)
        assert apart(groups, parts)
        assert [set(labels[part]) for part in parts] == [{0, 1, 2}] * 3
        assert split.subset or sorted(np.concatenate(parts)) == list(range(len(groups)))


@pytest.mark.parametrize("count", [200, 3000])
def test_grouped_parts_have_the_size_and_balance_asked_for(count):
    random = np.random.default_rng(0)
    groups = np.repeat(np.arange(count), random.geometric(0.3, count))
    labels = (groups % 5 == 0).astype(int)
    decoded = data(labels, groups=groups)
    tests = [draw(decoded, Split(folds=4), 0, 0, fold).test for fold in range(4)]
    assert sorted(np.concatenate(tests)) == list(range(len(groups)))
    others = [draw(decoded, Split(test=0.3), 0, 0, None).test, draw(decoded, Split(subset=0.4), 0, 0, None).train]
    for part, share in zip([*tests, *others], [0.25] * 4 + [0.3, 0.32], strict=True):
        assert len(part) / len(groups) == pytest.approx(share, abs=0.01)
        assert labels[part].mean() == pytest.approx(labels.mean(), abs=0.01)
    assert set(draw(decoded, Split(folds=4), 0, 1, 0).test) not in map(set, tests)


def test_a_small_subset_takes_whole_groups():
    groups = np.arange(8000) // 4
    parts = draw(data(groups % 2, groups=groups), Split(subset=160), 0.1, 0, None)
    assert np.unique(groups[np.concatenate(parts)], return_counts=True)[1].tolist() == [4] * 40


@pytest.mark.parametrize(
    ("columns", "source"),
    [
        ({"lesion_id": runs(4), "age": runs(8)}, "lesion_id"),
        ({"PatientID": runs(4)}, "PatientID"),
        ({"Subject": runs(4)}, "Subject"),
        ({"anon patient no.": runs(4)}, "anon patient no."),
        ({"StudyInstanceUID": runs(4)}, "StudyInstanceUID"),
        ({"lesion_id": runs(2), "patient_id": runs(4), "scan": np.arange(96) % 3}, "patient_id"),
        ({"lesion_id": runs(4), "patient_id": runs(1)}, "lesion_id"),
        ({"patient_id": runs(1)}, None),
        ({"patient_age": runs(4), "lesion_type": runs(8), "site_id": np.arange(96) % 3}, None),
        ({"lesion": np.arange(96) // 4 % 2, "class_id": np.arange(96) // 4 % 2}, None),
    ],
)
def test_a_column_that_plainly_identifies_subjects_is_used_by_default(columns, source):
    decoded = data(**columns)
    assert getattr(decoded.grouping("auto"), "source", None) == source
    assert decoded.groups("none") is None


@pytest.mark.parametrize("columns", [{"patient_id": runs(4), "slide_id": np.arange(96) % 12}, {"tree_id": runs(4)}])
def test_a_doubtful_column_is_asked_about(columns):
    decoded, first = data(**columns), next(iter(columns))
    with pytest.raises(InputError, match=f"{' or '.join(columns)} may mark .* set split.group"):
        decoded.groups("auto")
    assert decoded.groups(first.upper()).tolist() == (np.arange(96) // 4).tolist()


@pytest.mark.parametrize(
    "rule", ["auto", "folder", {"folder": 2}, {"folder": -1}, {"name": 2}, {"name": -2}, {"name": r"_(P\d+)-"}]
)
def test_groups_come_from_a_folder_level_or_a_part_of_the_name(rule):
    names = [f"c{index // 4 % 2}/Patient {index // 4}/scan_P{index // 4}-{index % 4}.png" for index in range(96)]
    assert data(names=names).groups(Split(group=rule).group).tolist() == (np.arange(96) // 4).tolist()


def test_files_numbered_afresh_in_each_class_are_not_subjects():
    assert (
        data(np.arange(96) % 2, [f"c{index % 2}/lesion_{index // 2}.png" for index in range(96)]).groups("auto") is None
    )


def test_spellings_of_a_subject_are_one_group_and_unknown_subjects_stand_alone():
    cells = ["P1", "p1 ", "7", "7.0", "", "", "NA", "NA"]
    assert data([0, 1] * 4, patient_id=cells).groups("auto").tolist() == [0, 0, 1, 1, 2, 3, 4, 5]


def test_groups_that_share_an_image_are_one_unless_it_is_blank():
    pixels = images(8)
    pixels[2], pixels[[5, 7]] = pixels[0], 0
    decoded = decode(Data(["a", "b"], Part(pixels, [0] * 4 + [1] * 4, np.arange(8) // 2)))
    assert decoded.groups("auto").tolist() == [0, 0, 0, 0, 1, 1, 2, 2]


def test_a_drawn_test_set_shares_no_group_with_the_datasets_own_validation_set():
    pixels, groups = images(120), np.append(np.arange(96) // 4, np.arange(24))
    train, validation = (Part(pixels[part], groups[part] % 2, groups[part]) for part in (slice(96), slice(96, 120)))
    parts = draw(decode(Data(["a", "b"], train, validation=validation)), Split(), 0.1, 0, None)
    assert len(parts.validation)
    assert apart(groups, parts[1:])


def test_groups_change_the_key_of_a_trial_but_not_the_digest_of_the_data():
    plain, fours, eights = data(), data(patient=runs(4)), data(patient=runs(8))
    assert plain.digest == fours.digest == eights.digest == fours.grouped_digest("none")
    assert len({each.grouped_digest("auto") for each in (plain, fours, eights)}) == 3


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (Split(group="patient_di"), "no column 'patient_di': did you mean patient_id"),
        (Split(group={"folder": 2}), r"finds nothing in c/0.png, c/1.png, c/2.png and 93 more"),
        (Split(folds=13), "'c0' has too few groups for 13 folds: grouped by patient_id, it has 12"),
    ],
)
def test_unusable_groups_name_the_cause(split, message):
    with pytest.raises(InputError, match=message):
        draw(data(names=[f"c/{n}.png" for n in range(96)], patient_id=runs(4)), split, 0.1, 0, 0)
