"""torchvision's operations for PIL images, by the calls that it makes to Pillow."""

from PIL import Image, ImageEnhance, ImageOps


def _affine(image, *matrix):
    return image.transform(image.size, Image.AFFINE, matrix, Image.NEAREST)


def rand_augment(image, choice, sign, magnitude):
    """One of the 14, each with its magnitude from 31 even steps."""

    def up_to(most):
        return sign * most * magnitude / 30

    return [
        lambda: image,
        lambda: _affine(image, 1, up_to(0.3), 0, 0, 1, 0),
        lambda: _affine(image, 1, 0, 0, up_to(0.3), 1, 0),
        lambda: _affine(image, 1, 0, -int(up_to(150 / 331 * image.width)), 0, 1, 0),
        lambda: _affine(image, 1, 0, 0, 0, 1, -int(up_to(150 / 331 * image.height))),
        lambda: image.rotate(up_to(30)),
        lambda: ImageEnhance.Brightness(image).enhance(1 + up_to(0.9)),
        lambda: ImageEnhance.Color(image).enhance(1 + up_to(0.9)),
        lambda: ImageEnhance.Contrast(image).enhance(1 + up_to(0.9)),
        lambda: ImageEnhance.Sharpness(image).enhance(1 + up_to(0.9)),
        lambda: ImageOps.posterize(image, 8 - round(magnitude / 7.5)),
        lambda: ImageOps.solarize(image, 255 - 8.5 * magnitude),
        lambda: ImageOps.autocontrast(image),
        lambda: ImageOps.equalize(image),
    ][choice]()


def _turn_hue(image, turns):
    if image.mode == "L":
        return image
    hue, *others = image.convert("HSV").split()
    hue = hue.point(lambda value: (value + int(turns * 255)) % 256)
    return Image.merge("HSV", (hue, *others)).convert("RGB")


JITTERS = {
    "brightness": lambda image, factor: ImageEnhance.Brightness(image).enhance(factor),
    "contrast": lambda image, factor: ImageEnhance.Contrast(image).enhance(factor),
    "saturation": lambda image, factor: ImageEnhance.Color(image).enhance(factor),
    "hue": _turn_hue,
}
