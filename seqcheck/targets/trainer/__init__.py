"""The driver and the recipe of every trainer that is built on transformers' Trainer."""
