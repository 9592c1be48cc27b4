"""BasicSR from its checkout, and GFPGAN with BasicSR from pip."""

NEEDS = ("cv2", "lmdb", "tensorboard", "yaml")
SHORT = "num_gpu=1 logger:save_checkpoint_freq=2 logger:print_freq=1 datasets:train:num_worker_per_gpu=1"


def train_and_resume(repository, command, changes):
    for steps in (2, 4):
        output = repository.run(f"{command} --auto_resume --force_yml {SHORT} {changes} train:total_iter={steps}")
    assert "Resuming training from epoch" in output
    return repository.latest("experiments/*/models/net_g_4.pth")


def test_basicsr(checkout):
    repository = checkout("BasicSR", NEEDS)
    repository.variables["PYTHONPATH"] += f":{repository.root}"
    repository.images("images", 32, count=16)
    repository.execute("""
        import os, setup
        setup.write_version_py()
        from basicsr.utils.lmdb_util import make_lmdb_from_imgs
        names = sorted(os.listdir("images"))
        make_lmdb_from_imgs("images", "data.lmdb", names, [name[:-4] for name in names])
    """)
    repository.needs_gpu()
    command = f"basicsr/train.py -opt {repository.latest('options/train/StyleGAN/*.yml')}"
    changes = "datasets:train:dataroot_gt=data.lmdb network_g:out_size=32 network_d:out_size=32 train:net_d_reg_every=2"
    snapshot = train_and_resume(repository, command, changes)
    repository.run(f"inference/inference_stylegan2.py --size 32 --ckpt {snapshot}")
    repository.assert_picture("samples/*.png")


def test_basicsr_with_its_jit_switch(checkout):
    output = checkout("GFPGAN", ("basicsr", *NEEDS)).execute(
        """
        import os, torch
        from basicsr.archs.stylegan2_arch import StyleGAN2Generator
        from basicsr.ops.fused_act import fused_act
        image, _ = StyleGAN2Generator(8)([torch.randn(1, 512)])
        print(list(image.shape), fused_act.fused_act_ext.__doc__)
        """,
        BASICSR_JIT="True",
        TORCH_EXTENSIONS_DIR="failed-build",
    )
    assert "[1, 3, 8, 8] fusedops, standing in" in output
    assert "does not serve the extension 'deform_conv'" in output
    assert "unset BASICSR_JIT" in output


def test_gfpgan(checkout):
    repository = checkout("GFPGAN", ("basicsr", "facexlib", *NEEDS))
    repository.variables["PYTHONPATH"] += f":{repository.root}"
    repository.images("images", 512, count=4)
    repository.execute("""
        import torch, torchvision
        from facexlib.detection import RetinaFace
        from facexlib.parsing import ParseNet
        from gfpgan.archs.gfpganv1_arch import GFPGANv1
        torch.save(torchvision.models.vgg19().state_dict(), "experiments/pretrained_models/vgg19-dcbb9e9d.pth")
        torch.save(RetinaFace("resnet50").state_dict(), "gfpgan/weights/detection_Resnet50_Final.pth")
        torch.save(ParseNet(512, 512, parsing_ch=19).state_dict(), "gfpgan/weights/parsing_parsenet.pth")
        network = GFPGANv1(512, channel_multiplier=1, input_is_latent=True, different_w=True, sft_half=True)
        torch.save({"params_ema": network.state_dict()}, "gfpgan/weights/GFPGANv1.pth")
    """)
    repository.run("inference_gfpgan.py -v 1 --aligned --bg_upsampler none -i images/00000000.png -o restored")
    repository.assert_picture("restored/restored_faces/*.png")
    repository.needs_gpu()
    folders = " ".join(f"datasets:{key}=images" for key in ("train:dataroot_gt", "val:dataroot_lq", "val:dataroot_gt"))
    changes = f"{folders} network_g:decoder_load_path=~ train:net_d_reg_every=2"
    train_and_resume(repository, "gfpgan/train.py -opt options/train_gfpgan_v1_simple.yml", changes)


def test_a_jpeg_quality_may_be_a_float(checkout):
    output = checkout("GFPGAN", ("cv2",)).execute("""
        import cv2, numpy
        image = numpy.arange(192, dtype="u1").reshape(8, 8, 3)
        first, second = (cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, q])[1].tobytes() for q in (60.7, 60))
        print("same:", first == second)
    """)
    assert "same: True" in output
