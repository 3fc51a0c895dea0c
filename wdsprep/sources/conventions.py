"""The names that people and other tools usually give things. They are the defaults of the references."""

import re

# Fields and columns, the likeliest first.
CAPTION_NAMES = ("caption", "text", "txt", "captions", "prompt")
INSTRUCTION_NAMES = ("edit_prompt", "instruction", "edit_instruction", "instruction_list", "edited_prompt_list", "edit")
FILE_NAMES = (
    *("file_name", "filename", "image_file_name", "file", "path", "image", "image_file", "image_path"),
    *("image_name", "file_path", "filepath", "img"),
)
STEM_NAMES = ("image_id", "img_id", "id", "key", "name")  # they may give a picture's name, with no folder or suffix
VIDEO_NAMES = (
    *("video_path", "video", "media_path", "video_file_name", "video_file", "video_name", "video_filename"),
    *("clip_path", "vid_path", "mp4"),
)
VIDEO_STEM_NAMES = ("video_id", "videoid", "clip_id", "clip_name", "vid")
URL_NAMES = ("url", "image_url", "img_url", "link")
LIST_OF_TAGS = re.compile(r"tag|keyword|label|word|object|attribute|categor", re.IGNORECASE)
MAY_BE_A_CAPTION = re.compile(r"(caption|description|desc|alt_?text|tags?|tag_string)$", re.IGNORECASE)
NO_CAPTION = re.compile(r"licen[sc]e|copyright|exif|author|attribution|error|user|owner|credit", re.IGNORECASE)
LIST_OF_CAPTIONS = re.compile(r"(caption|text|prompt|sentence|instruction|description)(s|_list)", re.IGNORECASE)

# Files.
CAPTION_SUFFIXES = ("txt", "caption", "text")
OTHER_CAPTION_SUFFIXES = ("tags", "tag", "cap", "prompt", "desc")  # they are read only if the user names them
CAPTION_FOLDER = re.compile(r"(^|/)(captions?|texts?|txt|prompts)/", re.IGNORECASE)
MASK_ENDING = re.compile(r"[-_.]mask(label)?$", re.IGNORECASE)
MASK_FOLDER = re.compile(r"(^|/)masks?/", re.IGNORECASE)
IMAGE_FOLDERS = ("", "images/", "image/", "imgs/", "img/")
REPEATS_FOLDER = re.compile(r"(\d+)_(.+)")  # kohya's `10_sks dog`
REPEATS_PARENTS = ("img", "reg")
CAMERA_FOLDER = re.compile(r"\d{3}_[A-Z0-9]{4}")
CARD_FOLDERS = ("", "assets", "asset", "docs", "doc", "figures", "figs", "static", "media", "resources")

# Tables. The `datasets` library's are always read, and others if they name the pictures and captions are missing.
METADATA_TABLES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")
CAPTION_TABLES = ("metadata.json", *(f"captions.{suffix}" for suffix in ("csv", "tsv", "jsonl", "json", "parquet")))
VIDEO_LISTS = ("videos.txt", "video.txt")  # each has a path on a line. The next two have a line for each of those.
CAPTION_LISTS = ("prompts.txt", "prompt.txt", "captions.txt", "caption.txt")
IMAGE_LISTS = ("images.txt", "image.txt")
ABOUT_CAPTIONS = re.compile(r"caption|metadata|prompt", re.IGNORECASE)

# What a word in a folder's, a file's or a column's name says of a picture. The first row that has the word counts.
MASK, MAP, TARGET, CONTROL, PLAIN = "mask", "map", "target", "control", "plain"
_ROLES = {
    MASK: "mask masks masklabel",
    MAP: "depth canny pose openpose seg segmentation normals lineart annotations trimaps",
    TARGET: "target targets tgt edit edited output outputs out end after result results gt hr hq",
    CONTROL: "control controls ctrl condition conditioning cond condlabel source sources src input inputs in start "
    "before original originals orig ref refs reference references lr lq",
    PLAIN: "image images img imgs photo photos jpegimages file name path train data",
}
_SPLITS = {"train": "train training", "val": "val valid validation dev eval", "test": "test testing"}
_ROLE_OF = {word: role for role, words in _ROLES.items() for word in words.split()}
_SPLIT_OF = {word: split for split, words in _SPLITS.items() for word in words.split()}


def file_names(videos: bool) -> tuple[str, ...]:
    """Beside a column of videos, one of pictures has their first frames."""
    return (*VIDEO_NAMES, *FILE_NAMES) if videos else FILE_NAMES


def words_in(name: str) -> list[str]:
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def role_of(name: str) -> str | None:
    """Of `control_2`, `edited_image` and so on. None if its words say nothing, and PLAIN if it has none."""
    if "edit_image" in name:  # the column of the pictures to edit, whereas a file called a_edit.png is the result
        return CONTROL
    roles = {_ROLE_OF.get(word) for word in words_in(name)}
    return next((role for role in (MASK, MAP, TARGET, CONTROL) if role in roles), None if None in roles else PLAIN)


def split_in(name: str) -> str | None:
    """The split that a file's path speaks of, as `data/train-00000.parquet` does. The last word counts."""
    return next((_SPLIT_OF[word] for word in reversed(words_in(name)) if word in _SPLIT_OF), None)


def without_split(name: str) -> str:
    """`seg_train` and `seg_test` give the same."""
    return " ".join(word for word in words_in(name) if word not in _SPLIT_OF)
