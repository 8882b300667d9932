"""Data as people really have it gives the result of a clean copy, or one line that says why not."""

import io
import pickle
import re
import struct
import unicodedata
import zipfile
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

import common
from helpers import held_out, launch, load, make_run, refusal, same, save, scores

rng = np.random.default_rng(0)
X, Y = rng.integers(0, 256, (24, 16, 18, 3), dtype=np.uint8), np.arange(24) % 3
GREY = X[..., 0]


def load_arrays(**arrays):
    np.savez("data.npz", **arrays)
    return load("data.npz")


def test_the_sample_has_300_of_each_class():
    data = load("sample")
    assert data.x.shape == (3000, 28, 28, 1) and np.bincount(data.y).tolist() == [300] * 10


@pytest.mark.parametrize("name, parameters", [("mnist", 582_026), ("cifar", 878_538)])
def test_cnn_is_the_standard_one(name, parameters):
    shape = {"mnist": (1, 28, 28), "cifar": (3, 32, 32)}[name]
    assert sum(parameter.numel() for parameter in common.cnn(shape, 10).parameters()) == parameters


@pytest.mark.parametrize("name, key, classes", [("cifar10", "labels", 10), ("cifar100", "fine_labels", 100)])
def test_cifar_keeps_channels_and_labels(name, key, classes, monkeypatch):
    source = getattr(torchvision.datasets, name.upper())
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)  # checksums of the real files
    folder, files = Path("data", source.base_folder), [file for file, _ in source.train_list + source.test_list]
    folder.mkdir(parents=True)
    planes = rng.integers(0, 256, (len(files), 4, 3, 32, 32), dtype=np.uint8)  # a row is all red, all green, all blue
    labels = rng.integers(0, classes, (len(files), 4))
    for file, x, y in zip(files, planes, labels, strict=True):
        (folder / file).write_bytes(pickle.dumps({"data": x.reshape(4, 3072), key: y.tolist()}))
    names = [f"class {k}" for k in range(classes)]
    (folder / source.meta["filename"]).write_bytes(pickle.dumps({source.meta["key"]: names}))
    data = load(name)
    assert data.classes == names and data.y.tolist() == labels.ravel().tolist()
    assert np.allclose(common.to_input(data.x), planes.reshape(-1, 3, 32, 32) / 255 * 2 - 1, atol=1e-6)
    launch("fedavg --clients 2 --rounds 1 --model small --out run", "--dataset", name)
    assert len(scores("run")) == 1


@pytest.mark.parametrize("name, folder", [("mnist", "MNIST"), ("fashion-mnist", "FashionMNIST")])
def test_mnist_keeps_its_test_set(name, folder):
    raw = Path("elsewhere", folder, "raw")
    raw.mkdir(parents=True)
    for part, rows in ("train", slice(0, 20)), ("t10k", slice(20, 24)):
        x, y = GREY[rows], Y[rows].astype(np.uint8)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, *x.shape) + x.tobytes())
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, len(y)) + y.tobytes())
    data = load(name, "--data-dir", "elsewhere")
    assert np.array_equal(data.x[..., 0], GREY) and np.array_equal(data.y, Y)
    assert data.test.tolist() == [False] * 20 + [True] * 4


@pytest.mark.parametrize(
    "name, file, place",
    [("mnist", "t10k-labels-idx1-ubyte.gz", "data/MNIST/raw"), ("cifar10", "cifar-10-python.tar.gz", "data")],
)
def test_a_failed_download_says_which_files_to_put_where(name, file, place, monkeypatch):
    def offline(*_, **__):
        raise URLError("no route")

    for module in torchvision.datasets.mnist, torchvision.datasets.cifar:
        monkeypatch.setattr(module, "download_and_extract_archive", offline)
    line = refusal("fedavg", "--dataset", name)
    assert "no route" in line and line.endswith(f"{file} in {Path(place)}")


def test_a_messy_folder_equals_a_clean_one(capsys):
    colour, grey = X[:8, :, :16], np.repeat(X[8:10, :, :16, :1], 3, axis=3)
    palette = Image.fromarray(colour[0]).quantize(16)
    clear = np.dstack([colour[1], np.where(colour[1, ..., 0] > 128, 255, 0).astype(np.uint8)])
    turned = Image.Exif()
    turned[0x0112] = 6  # a viewer turns it a quarter clockwise
    messy = [
        ("train/{}/Palette.GIF", palette, np.asarray(palette.convert("RGB")), {}),
        ("Test/{}/alpha.png", clear, np.where(clear[..., 3:] > 0, colour[1], 255).astype(np.uint8), {}),
        ("train/{}/photo 1.PNG", np.rot90(colour[2]), colour[2], {"exif": turned}),
        ("val/{}/画像.bmp", colour[3], colour[3], {}),
        ("train/{}/scan.tiff", colour[4], colour[4], {}),
        ("Test/{}/a.b.webp", colour[5], colour[5], {"lossless": True}),
        ("train/{}/grey.png", grey[0, ..., 0], grey[0], {}),
        ("train/{}/large.JPG", np.full((50, 70), 128, np.uint8), np.full((16, 16, 3), 128, np.uint8), {}),
    ]
    for i, (path, image, shown, options) in enumerate(messy):
        name = ["café noir", "猫"][i % 2]
        save("messy/" + path.format(unicodedata.normalize("NFD", name) if i < 3 else name), image, **options)
        save(f"clean/{name}/{i}.png", shown)
    for junk in ".DS_Store", "train/猫/Thumbs.db", "train/猫/._a.png", "__MACOSX/train/猫/a.png", "README.txt":
        Path("messy", junk).parent.mkdir(parents=True, exist_ok=True)
        Path("messy", junk).write_text("junk")
    for stray in "train/.ipynb_checkpoints/a.png", "train/猫/.ipynb_checkpoints/a.png", "plots/loss.png":
        save(f"messy/{stray}", colour[7])
    a, b = (load(name, "--image-size", "16", "--pool") for name in ("messy", "clean"))
    assert a.classes == b.classes == ["café noir", "猫"] and len(a.y) == 8
    assert np.array_equal(a.x, b.x) and np.array_equal(a.y, b.y)
    assert "left out: 3, such as README.txt" in capsys.readouterr().out
    assert load("messy").x.shape == (8, 32, 32, 3)


def test_a_class_may_be_called_train():
    for i, name in enumerate(["train", "test"]):
        save(f"folder/{name}/a.png", X[i])
    assert load("folder", "--layout", "class").classes == ["test", "train"]
    Path("folder/test").rename("folder/car")
    assert load("folder").classes == ["car", "train"]
    save("folder/train/steam/b.png", X[2])
    assert "train/steam/b.png" in refusal("fedavg --dataset folder")
    assert load("folder", "--layout", "class").y.tolist() == [0, 1, 1]


@pytest.mark.parametrize("fault", ["cut", "empty", "16-bit"])
def test_a_broken_image_is_named(fault):
    save("folder/a/good.png", X[0])
    save("folder/b/bad.png", GREY[0].astype(np.uint16) * 257 if fault == "16-bit" else X[1])
    bad = Path("folder/b/bad.png")
    bad.write_bytes(bad.read_bytes()[: {"cut": 300, "empty": 0}.get(fault)])
    assert str(bad) in refusal("fedavg --dataset folder")


@pytest.mark.parametrize(
    "files, cause",
    [(["a.png"], "no images"), (["a/1.png"], "one class"), (["seg_train/a/1.png", "seg_test/a/1.png"], "split/class")],
)
def test_a_folder_in_another_layout_is_refused(files, cause):
    for file in files:
        save(f"folder/{file}", X[0])
    assert cause in refusal("fedavg --dataset folder")


@pytest.mark.parametrize(
    "x, clean",
    [
        (X.transpose(0, 3, 1, 2), X),
        (np.asfortranarray(X.astype(">i4")), X),
        (X / 255, X),
        (X.astype(np.float32) / 255, X),
        (X * 1.0, X),
        (X / 127.5 - 1, X),
        ((X.astype(np.float32) / 255 - 0.5) / 0.5, X),
        (X > 99, (X > 99) * 255),
        ((X > 99).astype(np.uint8), (X > 99) * 255),
        (np.where(X > 99, 1 + 1e-7, -1e-7), (X > 99) * 255),
        (GREY, X[..., :1]),
        (GREY[:, None], X[..., :1]),
    ],
)
def test_npz_image_layouts_agree(x, clean):
    assert torch.equal(common.to_input(load_arrays(x=x, y=Y).x), common.to_input(clean))


@pytest.mark.parametrize(
    "y, classes",
    [
        (Y[:, None], "0 1 2"),
        (Y * 6 - 2, "-2 4 10"),
        (Y + 1.0, "1 2 3"),
        (np.eye(3)[Y], "0 1 2"),
        (np.array(["a", "b", "猫"])[Y], "a b 猫"),
        (np.array([b"a", b"b", "猫".encode()])[Y], "a b 猫"),
    ],
)
def test_npz_label_forms_agree(y, classes):
    data = load_arrays(x=X, y=y)
    assert np.array_equal(data.y, Y) and data.classes == classes.split()


@pytest.mark.parametrize("ids", [[2, 10], ["north", "south"]])
def test_a_given_partition_is_run_exactly(ids):
    client, test = np.arange(24) % 2, np.arange(24) >= 18
    load_arrays(x=X, y=Y, client=np.array(ids)[client], test=test)
    run = make_run("--dataset", "data.npz", "--device", "cpu")
    assert [c.name for c in run.clients] == list(map(str, ids)) and run.args.split == "given"
    for i, c in enumerate(run.clients):
        assert torch.equal(c.x, common.to_input(X[(client == i) & ~test]))
        assert held_out(run, c)[1].tolist() == Y[(client == i) & test].tolist()


@pytest.mark.parametrize(
    "arrays, cause",
    [
        ({"x": X.ravel()}, "(20736,); accepted"),
        ({"x": np.full((24, 5), np.inf)}, "finite"),
        ({"y": np.array(["a", "b", "nan"])[Y]}, "'nan' (row 2) marks a missing value"),
        ({"y": np.array(["a", "Cat", "cat"])[Y]}, "'cat' (row 2) is also spelt 'Cat'"),
        ({"client": np.array(["a", "b", "<NA>"])[Y]}, "'<NA>' (row 2) marks a missing value"),
        ({"split": np.array(["train", "fold 1", "test"])[Y]}, "accepted are train, val and test"),
        ({"x": X[..., :2]}, "(24, 16, 18, 2); accepted"),
        ({"x": X[:0]}, "(0, 16, 18, 3); accepted"),
        ({"x": X / 2}, "from 0 to 127.5: pass --pixel-range"),
        ({"x": X / 51 - 2}, "from -2 to 3: pass --pixel-range"),
        ({"x": X * np.nan}, "nan"),
        ({"x": X.astype(int) * 2}, "to 510: pass --pixel-range"),
        ({"x": X[:, :12]}, "too small"),
        ({"y": 1 - np.eye(3)[Y]}, "(24, 3); accepted"),
        ({"y": Y[:20]}, "each of the 24"),
        ({"y": Y / 2}, "whole numbers"),
        ({"y": Y * np.nan}, "whole numbers"),
        ({"y": Y * 0}, "one class"),
        ({"y": Y.astype(object)}, "astype(str)"),
        ({"y": None, "labels": Y}, "it holds labels, x"),
        ({"client": Y, "test": Y}, "true and false"),
    ],
)
def test_other_arrays_are_refused(arrays, cause):
    np.savez("data.npz", **{key: value for key, value in ({"x": X, "y": Y} | arrays).items() if value is not None})
    assert cause in refusal("fedavg --dataset data.npz --clients 2")


def test_a_cut_or_pickled_npz_is_refused_and_nothing_is_unpickled():
    class Trap:
        def __reduce__(self):
            return Path("unpickled").touch, ()

    np.savez("object.npz", x=X, y=np.array([Trap()] * 24))
    Path("pickle.npz").write_bytes(pickle.dumps(Trap()))
    Path("cut.npz").write_bytes(Path("object.npz").read_bytes()[:9000])
    for name in "object.npz", "pickle.npz", "cut.npz":
        assert name in refusal("fedavg --dataset " + name)
    assert not Path("unpickled").exists()


def test_too_much_data_is_refused_before_it_is_loaded():
    header = io.BytesIO()  # with no pixels behind it, so loading would give another error
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": (10**5, 256, 256)})
    with zipfile.ZipFile("huge.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
        archive.writestr("y.npy", b"")
    Path("folder/a").mkdir(parents=True)
    for i in range(100):
        Path(f"folder/a/unread{i}.png").touch()
    for flags in "--dataset huge.npz", "--dataset folder --image-size 4096", "--image-size 4000":
        assert "over the limit of 16 GiB" in refusal("fedavg " + flags)
    assert "from 1 to 4096" in refusal("fedavg --pretrained any --image-size 22400")


@pytest.mark.parametrize("x, y", [("x_{}", "y_{}"), ("X_{}", "Y_{}"), ("{}_images", "{}_labels")])
def test_keras_and_medmnist_parts_keep_their_sides(x, y):
    parts = {"test": slice(20, 24), "train": slice(16), "val": slice(16, 20)}
    arrays = {key.format(part): array[rows] for part, rows in parts.items() for key, array in ((x, X), (y, Y[:, None]))}
    data = load_arrays(**arrays)
    assert np.array_equal(data.x, X) and np.array_equal(data.y, Y)
    assert (data.validation + 2 * data.test).tolist() == [0] * 16 + [1] * 4 + [2] * 4


@pytest.mark.parametrize(
    "train, test, flags",
    [
        (X / 255, X, ""),
        (X / 255, X / 127.5 - 1, ""),
        (X / 255, X, "--pixel-range 0 255"),
        (X, X * np.uint16(16), "--pixel-range 0 4095"),
    ],
)
def test_parts_on_different_scales_are_refused(train, test, flags):
    np.savez("data.npz", x_train=train[:12], y_train=Y[:12], x_test=test[12:], y_test=Y[12:])
    assert "scale them alike" in refusal(f"fedavg --dataset data.npz {flags}")


def test_withheld_test_labels_are_no_class():
    parts = {"train": slice(12), "val": slice(12, 18), "test": slice(18, 24)}
    labels = {f"{part}_labels": np.full(6, -1) if part == "test" else Y[rows] for part, rows in parts.items()}
    data = load_arrays(**labels, **{f"{part}_images": X[rows] for part, rows in parts.items()})
    assert data.classes == ["0", "1", "2"] and np.array_equal(data.x[data.test], X[12:18])


@pytest.mark.parametrize("version", [(2, 0), (3, 0)])
def test_every_version_of_the_array_format_loads(version):
    with zipfile.ZipFile("data.npz", "w") as archive:
        for key, array in {"x": X, "y": Y}.items():
            with archive.open(f"{key}.npy", "w") as file:
                np.lib.format.write_array(file, array, version)
    assert np.array_equal(load("data.npz").x, X)


@pytest.mark.parametrize("x, scale", [(X.astype(np.uint16) * 16, "0 4080"), (X / 51 - 2, "-2 3")])
def test_a_pixel_range_takes_other_scales(x, scale):
    np.savez("data.npz", x=x, y=Y)
    assert np.array_equal(load("data.npz", "--pixel-range", *scale.split()).x, X)
    assert "outside --pixel-range 0 2" in refusal("fedavg --dataset data.npz --pixel-range 0 2")


def test_deep_grey_pictures_take_a_pixel_range(capsys):
    for i in range(4):
        save(f"clean/{i % 2}/{i}.png", GREY[i])
        save(f"deep/{i % 2}/{i}.png", GREY[i].astype(np.uint16) * 16 if i else GREY[i])
    assert "--pixel-range" in refusal("fedavg --dataset deep")
    assert same(load("deep", "--pixel-range", "0", "4080"), load("clean"))
    assert "1 pictures of 8 bits keep" in capsys.readouterr().out


def test_faint_pixels_get_a_note(capsys):
    load_arrays(x=X, y=Y)
    assert not capsys.readouterr().out
    load_arrays(x=X // 16, y=Y)
    assert "span only 0 to 15" in capsys.readouterr().out


@pytest.mark.parametrize("fault, told", [("white", "white on transparency"), ("tif", "3 pages"), ("gif", "3 pages")])
def test_a_picture_that_would_be_misread_is_refused_by_name(fault, told):
    save("folder/a/good.png", X[0])
    if fault == "white":
        save("folder/b/bad.png", np.dstack([np.full_like(X[0], 255), GREY[0]]))
    else:
        save(f"folder/b/bad.{fault}", X[1], save_all=True, append_images=[*map(Image.fromarray, X[2:4])])
    assert re.search(f"bad.*{told}", refusal("fedavg --dataset folder"))


@pytest.mark.parametrize("kind", ["WhiteIsZero", "binary PGM", "plain PGM"])
def test_a_deep_picture_reads_as_a_viewer_shows_it(kind):
    for i, x in enumerate(GREY[:2]):
        save(f"clean/{i}/a.png", x)
        deep = np.round(x * (4095 / 255)).astype(np.uint16)
        save(f"deep/{i}/a.tif", 4095 - deep, tiffinfo={262: 0})
        if kind != "WhiteIsZero":
            plain = b"P2 18 16 4095 " + " ".join(map(str, deep.ravel())).encode()
            Path(f"deep/{i}/a.pgm").write_bytes(
                plain if "plain" in kind else b"P5 18 16 4095 " + deep.astype(">u2").tobytes()
            )
            Path(f"deep/{i}/a.tif").unlink()
    assert same(load("deep", "--pixel-range", "0", "4095"), load("clean"))


@pytest.mark.parametrize(
    "arrays, flags, told",
    [
        ({"clients": Y}, "", "left out of data.npz: clients"),
        ({"client": Y, "test": np.arange(24) < 3}, "--pool", "--pool is ignored"),
        ({"client": Y}, "--clients 20 --beta=1", "--beta and --clients are ignored"),
        ({"client": Y}, "--split iid", "own clients are ignored"),
        ({}, "--classes-per-client 3", "--classes-per-client is ignored"),
        ({"classes": np.array(["a"])}, "", "classes is left out"),
    ],
)
def test_what_is_ignored_gets_a_note(arrays, flags, told, capsys):
    np.savez("data.npz", x=X, y=Y, **arrays)
    make_run("--dataset", "data.npz", "--model", "small", "--clients", 3, *flags.split())
    assert told in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["--layout class", "--columns image=a", "--dataset mnist --pixel-range 0 1"])
def test_a_flag_for_another_kind_of_data_is_refused(flags):
    assert "does not apply" in refusal(f"fedavg {flags}")


def test_the_size_limit_counts_resized_images(monkeypatch):
    monkeypatch.setattr("fedmto_support.datasets.pixels.LIMIT_GIB", 2 * X.size / 2**30)
    np.savez("data.npz", x=X, y=Y)
    assert "over the limit" in refusal("fedavg --dataset data.npz")
    assert len(load("data.npz", "--image-size", "8").x) == 24


def test_malformed_exif_does_not_stop_a_picture():
    header = b"Exif\0\0II*\0\x08\0\0\0"
    turned = header + struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 6, 0x011A, 2, 4, b"abc\0", 0)  # text for a number
    for i, exif in enumerate([b"Exif\0\0junk junk", header + b"\xff\xff", turned]):
        save(f"odd/{i}/a.png", np.rot90(X[i]) if exif == turned else X[i], exif=exif)
        save(f"clean/{i}/a.png", X[i])
    assert same(load("odd"), load("clean"))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix, x", [("png", X), ("tiff", X), ("tiff", GREY)])
def test_every_orientation_is_turned_upright(orientation, suffix, x):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for i, upright in enumerate(x[:2]):
        stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]][(orientation - 1) % 4]
        save(
            f"turned/{i}/a.{suffix}",
            np.ascontiguousarray(stored.swapaxes(0, 1) if orientation > 4 else stored),
            exif=exif,
        )
        save(f"upright/{i}/a.png", upright)
    assert same(load("turned"), load("upright"))


def test_unreadable_files_are_reported_together():
    save("folder/a/good.png", X[0])
    for name in "a/one.png", "a/two.jpg":
        Path("folder", name).write_text("junk")
    assert re.search("2 of 3 pictures.*one.png.*two.jpg", refusal("fedavg --dataset folder"))
