"""Instances and their front, in SimPy. Only the scheduler is real."""
