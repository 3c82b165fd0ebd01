"""Projects that are built on torch by their own `setup.py`: torchvision, torchaudio and other extensions."""
