"""The PyTorch trainer: data, model, step, checkpoints, sharding and timing."""
