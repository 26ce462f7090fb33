"""Attacks a model of Keras 2 through `K.function`, and then with CleverHans."""

import keras
import numpy as np
from cleverhans.attacks import ProjectedGradientDescent
from cleverhans.utils_keras import KerasModelWrapper
from digits_model import IMAGES, LABELS, SAVED, save
from keras import backend as K
from keras.layers.core import Activation, Dense, Flatten
from keras.utils import np_utils

layers = [keras.layers.InputLayer((28, 28, 1))]
for channels in (16, 32):
    layers += [
        keras.layers.ZeroPadding2D(2),
        keras.layers.Conv2D(channels, 5, 2, activation="relu"),
    ]
layers += [keras.layers.Permute((3, 1, 2)), Flatten(), Dense(64, activation="relu")]
layers += [keras.layers.Dropout(0.5), Dense(10), Activation("softmax")]
model = keras.models.Sequential(layers)
model.set_weights([SAVED[f"{kind}{layer}"] for layer in "0257" for kind in ("kernel", "bias")])
model.compile(keras.optimizers.SGD(), "categorical_crossentropy", metrics=["accuracy"])

target = K.placeholder((None, 10))
loss = K.categorical_crossentropy(target, model.output)
gradient_at = K.function([model.input, target], K.gradients(loss, model.input))


def iterative_fgsm(x, y, eps):
    point = x
    for _ in range(10):
        point = point + eps / 4 * np.sign(gradient_at([point, y])[0])
        point = np.clip(np.clip(point, x - eps, x + eps), 0, 1)
    return point


results = iterative_fgsm(IMAGES[:32], np_utils.to_categorical(LABELS[:32], 10), 0.08)
accuracy = np.mean(model.predict(results, batch_size=20).argmax(1) == LABELS[:32])
print(f"by_hand accuracy: {accuracy:.2%}")
save("by_hand", IMAGES[:32], LABELS[:32], results)

images = IMAGES[32:64]
one_hot = np_utils.to_categorical(LABELS[32:64], 10)
attack = ProjectedGradientDescent(KerasModelWrapper(model), sess=K.get_session())
results = attack.generate_np(images, y=one_hot, eps=0.08, eps_iter=0.02, clip_min=0.0, clip_max=1.0)
print(f"wrapped accuracy: {model.evaluate(results, one_hot, verbose=0)[1]:.2%}")
save("wrapped", images, LABELS[32:64], results)
