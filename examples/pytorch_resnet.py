"""Time each block of a ResNet-18 in a plain PyTorch training loop. It needs torchvision."""

import torch
import torchvision

import layerclock


def main():
    images, labels = torch.randn(8, 3, 64, 64), torch.randint(10, (8,))
    model = torchvision.models.resnet18(num_classes=10)
    criterion = torch.nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    layerclock.instrument(model)
    for _ in range(12):
        optimizer.zero_grad()
        criterion(model(images), labels).backward()
        optimizer.step()
    print(layerclock.report(model).table(depth=2))


if __name__ == "__main__":
    main()
