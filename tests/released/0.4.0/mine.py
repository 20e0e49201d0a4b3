import tadet


class Mine(tadet.Method):
    defaults = {"gamma": 1.0}
