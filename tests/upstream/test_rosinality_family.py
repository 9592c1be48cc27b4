"""rosinality's stylegan2-pytorch, and the repositories that carry a copy of it."""

import math
import re

import pytest
import torch

# Their READMEs tell the user to enter the data's folders in this table.
DATA_PATHS = """
    from configs import paths_config
    paths_config.dataset_paths.update(dict.fromkeys(paths_config.dataset_paths, "images"))
"""
ENCODER_TRAINING = "--max_steps=2 --val_interval=2 --save_interval=2 --batch_size=2 --workers=1 --test_workers=1"


def prepare_stylegan2_pytorch(checkout):
    repository = checkout("stylegan2-pytorch", ("IPython", "lmdb", "scipy", "skimage", "torchvision", "tqdm"))
    from torchvision import models

    repository.images("images/faces", 32)
    repository.run("prepare_data.py --out data --size 32 --n_worker 1 images")
    repository.cache_fid_inception()
    repository.cache_for_torch("vgg16-397923af.pth", models.vgg16().state_dict())
    return repository


def test_stylegan2_pytorch(checkout):
    repository = prepare_stylegan2_pytorch(checkout)
    repository.run("projector.py --help")
    repository.needs_gpu()
    for folder in ("checkpoint", "sample"):
        (repository.root / folder).mkdir(exist_ok=True)
    train = "train.py --size 32 --batch 8 --n_sample 4 --iter 5 --augment --augment_p 0.5"
    log = repository.run(f"{train} data", FUSEDOPS_LOG="1")
    assert "MultiResolutionDataset.__getitem__ of dataset reads a batch ahead" in log
    assert "Discriminator.forward of model is replayed as a CUDA graph" in log
    repository.run(f"{train} --ckpt checkpoint/000000.pt data")
    repository.run("generate.py --size 32 --pics 1 --ckpt checkpoint/000000.pt")
    repository.assert_picture("sample/000000.png")
    repository.run("projector.py --size 32 --step 100 --ckpt checkpoint/000000.pt images/faces/00000000.png")
    repository.assert_picture("00000000-project.png")
    repository.run("closed_form_factorization.py checkpoint/000000.pt")
    repository.run("apply_factor.py --size 32 --ckpt checkpoint/000000.pt factor.pt")
    repository.assert_picture("factor_index-*.png")


@pytest.mark.parametrize("allow_tf32", [False, True])
def test_stylegan2_pytorch_passes_its_checks_through_a_snapshot(checkout, allow_tf32):
    repository = prepare_stylegan2_pytorch(checkout)
    repository.needs_gpu()
    for folder in ("checkpoint", "sample"):
        (repository.root / folder).mkdir(exist_ok=True)
    before = f"import torch; torch.backends.cudnn.allow_tf32 = {allow_tf32}"
    log = repository.run("train.py --size 32 --batch 8 --n_sample 4 --iter 34 data", before, FUSEDOPS_LOG="1")
    assert ("Discriminator.forward of model has a CUDA graph that agrees with it" in log) == allow_tf32
    assert all(map(math.isfinite, map(float, re.findall(r"(?:r1|path): ([^;]+);", log))))
    assert repository.latest("checkpoint/*.pt").name == "000000.pt"


def test_stylegan2_pytorch_gets_the_same_batches_when_they_are_read_ahead(checkout):
    repository = prepare_stylegan2_pytorch(checkout)
    code = """
        import model, dataset, torch
        from torchvision.transforms import *
        steps = Compose([RandomHorizontalFlip(), ToTensor(), Normalize([0.5] * 3, [0.5] * 3, inplace=True)])
        loader = torch.utils.data.DataLoader(dataset.MultiResolutionDataset("data", steps, 32), 8, shuffle=True)
        torch.manual_seed(0)
        torch.save(torch.cat([*loader, *loader]), "batches.pt")
    """
    batches = []
    for switch in ("0", "1"):
        log = repository.execute(code, FUSEDOPS_ACCELERATE=switch, FUSEDOPS_LOG="1")
        assert ("reads a batch ahead" in log) == (switch == "1")
        batches.append(torch.load(repository.root / "batches.pt"))
    assert torch.equal(*batches)


def test_stylegan2_pytorch_metrics(checkout):
    repository = prepare_stylegan2_pytorch(checkout)
    repository.execute("""
        import argparse, model, torch
        torch.save({"g_ema": model.Generator(32, 512, 8).state_dict(), "args": argparse.Namespace()}, "random.pt")
    """)
    repository.needs_gpu()
    repository.run("calc_inception.py --size 32 data")
    output = repository.run("fid.py --size 32 --n_sample 100 --inception inception_data.pkl random.pt")
    output += repository.run("ppl.py --size 32 --n_sample 100 --space w random.pt")
    assert all(math.isfinite(float(re.search(rf"{name}: (\S+)", output).group(1))) for name in ("fid", "ppl"))


def prepare_encoder(repository):
    from torchvision import models

    repository.images("images", 256, count=4)
    repository.cache_for_torch("alexnet-owt-7be5be79.pth", models.alexnet().state_dict())
    widths = (64, 192, 384, 256, 256)
    repository.cache_for_torch(
        "alex.pth", {f"lin{i}.model.1.weight": torch.rand(1, n, 1, 1) for i, n in enumerate(widths)}
    )
    (repository.root / "pretrained_models").mkdir(exist_ok=True)
    repository.execute("""
        import torch
        from models.encoders.model_irse import Backbone
        from models.stylegan2.model import Generator
        torch.save(Backbone(112, 50, "ir_se", 0.6).state_dict(), "pretrained_models/model_ir_se50.pth")
        torch.save({"g_ema": Generator(256, 512, 8).state_dict(), "latent_avg": torch.zeros(512)}, "generator.pt")
    """)


@pytest.mark.parametrize(
    ("name", "train", "infer"),
    [
        ("pixel2style2pixel", "train.py", "inference.py"),
        ("restyle-encoder", "train_restyle_psp.py --n_iters_per_batch=2 --id_lambda=0.1", "inference_iterative.py"),
    ],
    ids=["pixel2style2pixel", "restyle-encoder"],
)
def test_encoder(checkout, name, train, infer):
    repository = checkout(name, ("cv2", "matplotlib", "tensorboard", "tqdm", "wandb"))
    prepare_encoder(repository)
    repository.run(f"scripts/{train} --help")
    repository.needs_gpu()
    command = f"scripts/{train} {ENCODER_TRAINING} --output_size=256 --lpips_lambda=0.8 --stylegan_weights=generator.pt"
    repository.run(f"{command} --start_from_latent_avg --exp_dir=first", DATA_PATHS)
    snapshot = repository.latest("first/checkpoints/iteration_*.pt")
    repository.run(f"{command} --start_from_latent_avg --exp_dir=second --checkpoint_path={snapshot}", DATA_PATHS)
    repository.run(f"scripts/{infer} --exp_dir=projected --checkpoint_path={snapshot} --data_path=images")
    repository.assert_picture("projected/inference_results/**/*.png")


def test_encoder4editing(checkout):
    repository = checkout("encoder4editing", ("matplotlib", "tensorboard"))
    prepare_encoder(repository)
    repository.run("scripts/train.py --help")
    repository.needs_gpu()
    options = "--stylegan_size=256 --stylegan_weights=generator.pt --id_lambda=0 --w_discriminator_lambda=0.1"
    options += " --start_from_latent_avg --save_training_data --keep_optimizer"
    repository.run(f"scripts/train.py {ENCODER_TRAINING} {options} --exp_dir=first", DATA_PATHS)
    snapshot = repository.latest("first/checkpoints/iteration_*.pt")
    resume = f"--resume_training_from_ckpt={snapshot} --sub_exp_dir=second --max_steps=4"
    resume += " --update_param_list max_steps sub_exp_dir"
    repository.run(f"scripts/train.py {resume}", DATA_PATHS)
    repository.latest("first/second/checkpoints/iteration_4.pt")


def test_styleclip(checkout):
    repository = checkout("StyleCLIP", ("ftfy", "regex", "tensorboard"))
    repository.variables["PYTHONPATH"] += f":{checkout('CLIP').root}"
    repository.save({"g_ema": {}}, "generator.pt")
    (repository.root / "ViT-B").mkdir()
    repository.execute("""
        import clip, torch
        from models.facial_recognition.model_irse import Backbone
        torch.save(Backbone(112, 50, "ir_se", 0.6).state_dict(), "faces.pt")
        small = clip.model.CLIP(64, 224, 1, 64, 32, 77, 49408, 64, 1, 1).eval()
        torch.jit.trace(small, (torch.ones(1, 3, 224, 224), clip.tokenize("a")), check_trace=False).save("ViT-B/32")
    """)
    repository.needs_gpu()
    random_clip = "import clip; del clip.clip._MODELS['ViT-B/32']"  # It then reads the file of that name.
    options = "--description=hair --ir_se50_weights=faces.pt"
    repository.run(f"optimization/run_optimization.py {options} --ckpt=generator.pt --step=3", random_clip)
    repository.assert_picture("results/final_result.jpg")
    train = f"mapper/scripts/train.py {options} {ENCODER_TRAINING} --stylegan_weights=generator.pt"
    repository.save(torch.randn(4, 18, 512), "latents.pt")
    train += " --latents_train_path=latents.pt --latents_test_path=latents.pt"
    repository.run(f"{train} --exp_dir=first", random_clip)
    snapshot = repository.latest("first/checkpoints/iteration_*.pt")
    repository.run(f"{train} --exp_dir=second --checkpoint_path={snapshot}", random_clip)
    repository.latest("second/checkpoints/iteration_*.pt")
