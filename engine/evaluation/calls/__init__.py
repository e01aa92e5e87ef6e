"""Call accuracy: does a model answer a question with the right calls, or with none?"""
