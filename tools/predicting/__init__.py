"""What tools/predict.py is made of: a saved model as one module, and its inputs."""
