"""Join group columns, DICOM patients and Roboflow file names into one group per image."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from warplab.data.decode_worker import hash_patient_id
from warplab.data.duplicates import EXPLICIT_GROUP_MASK
from warplab.data.prepare.decode_buffer import ImageRecord
from warplab.data.prepare.units import find_connected_components, hash_name
from warplab.data.readers.columns import normalize_column_name
from warplab.data.readers.groups import (
    INFERRED_COLUMNS,
    MISSING_IDENTIFIERS,
    ROBOFLOW_COLUMN,
    get_group_kind,
    parse_roboflow_stem,
)
from warplab.data.source import GROUP_COLUMN

logger = logging.getLogger(__name__)


# Without a suffix such as `_id`, these names also occur for columns of categories.
AMBIGUOUS_COLUMNS = ("case", "subject", "lesion")
FLAG_COLUMNS = ("case", "cases", "lesion", "lesions")  # Boolean if their values are 0 and 1
BOOLEAN_VALUES = {"true", "false", "yes", "no", "y", "n"}
DOMINANT_FRACTION = 0.9  # of the labeled images; a group this large leaves nothing to evaluate
MIN_CROSSED_GROUPS = 2  # the mean number of groups that share a value of a crossed column
DICOM_COLUMN = "DICOM PatientID"

Column = dict[int, list[str]]  # record index -> identifiers; tables may each contribute one
Node = tuple[str, str]  # namespace and identifier


def assign_groups(records: list[ImageRecord]) -> list[ImageRecord]:
    """Set `group` to the connected component of records that share any identifier.

    Identifiers are compared within one kind of column, so patient 7 and lesion 7 are unrelated.
    """
    labels = {i: record.label for i, record in enumerate(records) if record.label is not None}
    columns = {}
    for name, column in _collect_columns(records).items():
        if reason := _explain_non_identifier(name, column, labels):
            logger.warning(f"{name!r} is not used as a group: {reason}. Name it `group` to use it.")
        else:
            columns[name] = column
    if patients := _collect_dicom_patients(records):
        columns[DICOM_COLUMN] = patients
    roots = _find_components(columns)
    while crossed := _find_crossed_column(columns, roots, labels):
        logger.warning(
            f"{crossed!r} is not used as a group: its values repeat across other groups, and "
            "would merge them. Name it `group` to use it."
        )
        del columns[crossed]
        roots = _find_components(columns)
    if not roots:
        return records
    names = _get_component_names(records, columns, roots)
    logger.info(
        f"Groups by {', '.join(columns)}: {len(names):,}. Each stays in one split and one fold; to "
        "exclude a column, rename it."
    )
    return [r._replace(group=names[roots[i]]) if i in roots else r for i, r in enumerate(records)]


def hash_group(record: ImageRecord) -> int:
    """Return the `group` field of the record's identifier, or 0 without a group or a label."""
    if not (record.group and record.label):
        return 0
    group_hash = hash_name(f"{record.group}/{record.label}")
    is_inferred = record.group.partition("\t")[0] in INFERRED_COLUMNS
    return group_hash & ~EXPLICIT_GROUP_MASK if is_inferred else group_hash


def _collect_columns(records: Sequence[ImageRecord]) -> dict[str, Column]:
    columns = defaultdict[str, Column](dict)
    for index, record in enumerate(records):
        for name, value in record.group_keys:
            columns[name].setdefault(index, []).append(value.casefold())
        if stem := parse_roboflow_stem(record.path):
            columns[ROBOFLOW_COLUMN][index] = [stem.casefold()]
    if roboflow_column := columns.get(ROBOFLOW_COLUMN):
        stems = _get_values(roboflow_column)
        for index, record in enumerate(records):  # the original `a.jpg` of `a_jpg.rf.HASH.jpg`
            if (stem := record.path.rpartition("/")[2].replace(".", "_").casefold()) in stems:
                roboflow_column.setdefault(index, [stem])
        columns[ROBOFLOW_COLUMN] = _add_label_prefixes(roboflow_column, records)
    return columns


def _add_label_prefixes(stems: Column, records: Sequence[ImageRecord]) -> Column:
    """Prefix each stem with its label, as every class directory may have had a `1.jpg`.

    An unlabeled image takes the label of its stem if only one class has that stem.
    """
    labels = defaultdict[str, set[str]](set)
    for index, (stem, *_) in stems.items():
        if label := records[index].label:
            labels[stem].add(label)
    defaults = {
        stem: min(stem_labels) for stem, stem_labels in labels.items() if len(stem_labels) == 1
    }
    return {
        index: [f"{records[index].label or defaults.get(stem, '')}/{stem}"]
        for index, (stem, *_) in stems.items()
    }


def _collect_dicom_patients(records: Sequence[ImageRecord]) -> Column:
    missing = {None, *map(hash_patient_id, MISSING_IDENTIFIERS)}
    column = {
        i: [str(r.patient_hash)] for i, r in enumerate(records) if r.patient_hash not in missing
    }
    if len(_get_values(column)) == 1:
        logger.info(
            "All DICOM files have the same PatientID, as after anonymisation, so it is not used "
            "as a group."
        )
        return {}
    return column


def _get_values(column: Column) -> set[str]:
    return {value for values in column.values() for value in values}


def _explain_non_identifier(name: str, column: Column, labels: Mapping[int, str]) -> str | None:
    """Return why an inferred group column holds no identifiers, or None if it does."""
    if get_group_kind(name) == GROUP_COLUMN:
        return None
    values = _get_values(column)
    if len(values) == 1 and labels.keys() <= column.keys():
        return "it has a single value"
    if values <= BOOLEAN_VALUES or (
        normalize_column_name(name) in FLAG_COLUMNS and values <= {"0", "1"}
    ):
        return "its values are Boolean"
    rows = [(labels[i].casefold(), v) for i in column.keys() & labels.keys() for v in column[i]]
    if sum(label == value for label, value in rows) > DOMINANT_FRACTION * len(rows):
        return "it equals the label"
    pairs = set(rows)
    has_one_value_per_class = len(pairs) == len({label for label, _ in pairs})
    if (
        normalize_column_name(name) in AMBIGUOUS_COLUMNS
        and has_one_value_per_class
        and values == {value for _, value in pairs}
    ):
        return "the label determines its value"
    return None


def _get_namespaces(columns: Mapping[str, Column]) -> dict[str, str]:
    """Map each column to its identifier namespace.

    Columns of one kind share a namespace, unless they give one image different values.
    """
    namespaces: dict[str, str] = {}
    for name, column in columns.items():
        kind = get_group_kind(name) or name
        has_conflict = name != DICOM_COLUMN and any(
            columns[other].get(index, values) != values
            for other, namespace in namespaces.items()
            if namespace == kind and normalize_column_name(other) != normalize_column_name(name)
            for index, values in column.items()
        )
        namespaces[name] = f"{kind}:{normalize_column_name(name)}" if has_conflict else kind
    return namespaces


def _find_components(columns: Mapping[str, Column]) -> dict[int, int]:
    """Map each grouped record's index to the lowest index in its connected component."""
    first_indices: dict[Node, int] = {}
    edges = []
    for name, namespace in _get_namespaces(columns).items():
        for index, values in columns[name].items():
            for value in values:
                node = namespace, _normalize_identifier(name, namespace, value)
                edges.append((index, first_indices.setdefault(node, index)))
    return find_connected_components(edges)


def _normalize_identifier(name: str, namespace: str, value: str) -> str:
    if name == DICOM_COLUMN or namespace in (GROUP_COLUMN, ROBOFLOW_COLUMN):
        return value
    if namespace == "patient":  # comparable with DICOM's, of which only the hash is kept
        return str(hash_patient_id(value))
    return re.sub(r"^0+(?=\d+$)", "", value)  # spreadsheets drop leading zeros


def _find_crossed_column(
    columns: Mapping[str, Column], roots: Mapping[int, int], labels: Collection[int]
) -> str | None:
    """Find a column that merges other groups, such as a lesion's number within its patient."""
    if len(columns) < 2:
        return None
    names = sorted(columns, key=lambda name: len(_get_values(columns[name])))
    kinds = {name: "patient" if name == DICOM_COLUMN else get_group_kind(name) for name in names}
    trusted = [name for name in names if kinds[name] in (GROUP_COLUMN, "patient")]
    references = trusted or names[-1:]
    groups = _find_components({name: columns[name] for name in references})
    indices = [index for index in roots if not labels or index in labels]
    is_all_merged = _has_dominant_value(roots[index] for index in indices)
    for name in names:
        if name in references or kinds[name] is None:
            continue
        values = {i: columns[name][i][0] for i in indices if i in columns[name]}
        pairs = {(value, groups[i]) for i, value in values.items() if i in groups}
        value_count = len({value for value, _ in pairs})
        spans_groups = len(pairs) >= MIN_CROSSED_GROUPS * max(value_count, 1)
        merges_column_rows = _has_dominant_value(roots[index] for index in values)
        # A video or a case can include several patients; a lesion cannot.
        if kinds[name] == "lesion" and spans_groups:
            if merges_column_rows or "patient" in kinds.values():
                return name
        elif not _has_dominant_value(values.values()) and (
            (is_all_merged and name == names[0]) or (spans_groups and merges_column_rows)
        ):
            return name
    return None


def _has_dominant_value(values: Iterable[object]) -> bool:
    counts = Counter(values)
    return max(counts.values(), default=0) > DOMINANT_FRACTION * counts.total()


def _get_component_names(
    records: Sequence[ImageRecord], columns: Mapping[str, Column], roots: Mapping[int, int]
) -> dict[int, str]:
    """Name each component by a table's identifier, which is stable when it gains images.

    A DICOM patient is named by an image, because a hash of a PatientID can be brute-forced.
    """
    candidates = defaultdict[int, list[tuple[int, str | int]]](list)
    for name, namespace in _get_namespaces(columns).items():
        priority = {GROUP_COLUMN: 0, "patient": 1}.get(namespace, 2)
        priority = 4 if name in INFERRED_COLUMNS else priority
        prefix = "" if namespace == GROUP_COLUMN else f"{namespace}\t"
        for index, values in columns[name].items():
            if name == DICOM_COLUMN:
                candidates[roots[index]].append((3, records[index].content))
            else:
                candidates[roots[index]].append((priority, prefix + min(values)))
    best_names = {root: min(options)[1] for root, options in candidates.items()}
    return {
        root: value if isinstance(value, str) else f"patient of {value}"
        for root, value in best_names.items()
    }
