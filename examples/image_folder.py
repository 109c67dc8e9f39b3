"""Train on folders of images, audit the pool, and classify raw files.

    python examples/image_folder.py

The first part stands in for your own photos. It leaves one folder per class in runs/photos.
"""

from pathlib import Path

from PIL import Image

import advms

photos = Path("runs/photos")
sample = advms.load_data("fashion-sample")
for row, (pixels, label) in enumerate(zip(sample.test.stored, sample.test.y, strict=True)):
    if (name := sample.class_names[label]) in ("Trouser", "Sneaker", "Bag"):
        (photos / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[0].numpy()).resize((40 + row % 30,) * 2).save(photos / name / f"{row}.JPG")

# There is no test folder, so a fifth of each class is held out. The pool records which.
data = advms.load_data(photos, size=16)
threat = advms.Threat("8/255")
advms.train(data, threat, members=2, epochs=5, steps=2, batch_size=16, out="runs/photos-pool")

pool = advms.load_pool("runs/photos-pool")
test = advms.load_test_split(photos, pool)
result = advms.evaluate(pool, test.x, test.y, threat, effort="quick")
print(advms.summary(result))

for prediction in advms.predict(pool, test.origins[::20]):
    print(prediction.file, prediction.name)
