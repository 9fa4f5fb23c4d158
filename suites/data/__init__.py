"""Will these rows teach the model what their author thinks?"""
