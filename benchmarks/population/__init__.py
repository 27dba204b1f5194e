"""The default multiplier on a population of tasks, split once into a development half and a final half."""
