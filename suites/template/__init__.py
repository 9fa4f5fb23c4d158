"""Does the chat template write down what it is given?"""
